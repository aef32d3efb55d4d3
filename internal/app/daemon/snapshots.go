package daemon

import (
	"cmp"
	"context"
	"net/http"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/registry"
)

// decodeOptional is decode for a request that may have no body.
func decodeOptional(r *http.Request, value any) error {
	if r.ContentLength == 0 {
		return nil
	}
	return decode(r, value)
}

// decodeOptions decodes a request that holds options.
func decodeOptions(r *http.Request, request any, options *httpapi.Options) (host.StartOptions, error) {
	if err := decodeOptional(r, request); err != nil {
		return host.StartOptions{}, err
	}
	opts, err := checkOptions(*options)
	return opts, errkind.Invalid(err)
}

func saveBy(save func(*host.Sandbox, context.Context, host.SnapshotOptions) (host.Snapshot, error)) func(http.ResponseWriter, *http.Request, *host.Sandbox) error {
	return func(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
		var opts host.SnapshotOptions
		if err := cmp.Or(decodeOptional(r, &opts), errkind.Invalid(checkPaths(opts.SignKey))); err != nil {
			return err
		}
		saved, err := save(s, r.Context(), opts)
		if err != nil {
			return err
		}
		return respond(w, http.StatusOK, saved)
	}
}

func fork(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.Fork
	opts, err := decodeOptions(r, &request, &request.Options)
	if err != nil {
		return err
	}
	forks, err := s.Fork(r.Context(), *cmp.Or(request.Count, new(1)), opts)
	if err != nil {
		return err
	}
	var all []host.SandboxInfo
	for _, fork := range forks {
		all = append(all, fork.Info())
	}
	return created(w, r, all, forks...)
}

func (d *daemon) resume(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var options httpapi.Options
	opts, err := decodeOptions(r, &options, &options)
	if err == nil {
		s, err = d.Host.Resume(r.Context(), s.ID(), opts)
	}
	if err != nil {
		return err
	}
	return inspect(w, r, s)
}

func (d *daemon) resumeStored(w http.ResponseWriter, r *http.Request) error {
	var request httpapi.Resume
	opts, err := decodeOptions(r, &request, &request.Options)
	if err != nil {
		return err
	}
	ref, err := registry.ParseRef(request.Ref)
	if err != nil {
		return invalidf("ref: %w", err)
	}
	if ref.Digest == "" { // with its tag, it cannot pass for the start of an id
		ref.Tag = ref.TagOrDigest()
	}
	s, err := d.Host.Resume(r.Context(), ref.String(), opts)
	if err != nil {
		return err
	}
	return inspect(w, r, s)
}

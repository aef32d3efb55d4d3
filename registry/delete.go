package registry

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

// Registries differ in what they delete: tags, manifests with their tags, only
// manifests that have none, or nothing. What fails here leaves the tags as they were.

// undoTimeout bounds the putting back of tags, which goes on after an interrupt.
const undoTimeout = 30 * time.Second

func (r *repository) deleteTag(ctx context.Context, tag string) error {
	err := r.deleteTagOnly(ctx, tag)
	if r.oci() == nil {
		return err
	}
	// Some answer 404, which passes for success, to a deletion by tag.
	if slices.Contains([]int{http.StatusBadRequest, http.StatusMethodNotAllowed, http.StatusNotImplemented}, httpx.Status(err)) && !r.ref.isDockerHub() || err == nil {
		err = r.deleteByTwin(ctx, tag)
	}
	return r.adviseDeletion(err, r.ref.WithTag(tag))
}

func (r *repository) deleteTagOnly(ctx context.Context, tag string) error {
	return r.retry(ctx, "deleting tag "+tag, func() error { return r.backend.DeleteTag(ctx, tag) })
}

// deleteTags is deleteTag for many, at the cost of one where the store allows that.
func (r *repository) deleteTags(ctx context.Context, tags []string, try func(step string, remove func() error) error) error {
	if table, ok := r.backend.(backend.TagTable); ok && len(tags) > 0 {
		return try("deleting tags", func() error { return table.DeleteTags(ctx, tags) })
	}
	for _, tag := range tags {
		if err := try("deleting tag "+tag, func() error { return r.backend.DeleteTag(ctx, tag) }); err != nil {
			return err
		}
	}
	return nil
}

// deleteByTwin is for registries that delete only by digest, which takes every
// tag of the manifest along. The tag first moves to a twin, which is the same
// template under a digest of its own.
func (r *repository) deleteByTwin(ctx context.Context, tag string) error {
	m, err := r.current(ctx, tag)
	if err != nil || m.Digest == "" {
		return err
	}
	twin, err := twinOf(m, rand.Text())
	if err != nil {
		return err
	}
	if err := r.tryDeleting(ctx); err != nil && httpx.Status(err) != http.StatusBadRequest {
		return err
	}
	// A round by digest proves that we may delete before the tag is touched.
	if err := r.putManifest(ctx, twin); err != nil {
		return err
	}
	if err := r.deleteDigest(ctx, twin.Digest); err != nil {
		return err
	}
	if err = r.setTag(ctx, tag, twin, backend.Expect{}); err == nil {
		err = r.deleteDigest(ctx, twin.Digest)
	}
	if err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	if undoErr := r.putBack(ctx, tag, m, twin.Digest); undoErr != nil {
		return errors.Join(err, undoErr)
	}
	_ = r.deleteDigest(ctx, twin.Digest) // with no tag, it does no harm
	return err
}

// putBack points tag at m again, unless it names something else than nothing or stand-in.
func (r *repository) putBack(ctx context.Context, tag string, m backend.Manifest, standIn digest.Digest) error {
	if now, err := r.current(ctx, tag); err == nil && now.Digest != "" && now.Digest != standIn {
		return nil
	}
	if err := r.setTag(ctx, tag, m, backend.Expect{}); err != nil {
		return fmt.Errorf("tag %s named %s, and could not be put back: %w", tag, m.Digest, err)
	}
	return nil
}

func twinOf(m backend.Manifest, mark string) (backend.Manifest, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(m.Data, &fields); err != nil || fields == nil {
		return m, errors.New("the tag names no manifest that we can read")
	}
	fields["annotations"] = json.RawMessage(`{"io.sbxkit.deleting":"` + mark + `"}`)
	return encodeManifest(fields)
}

// deleteManifest deletes m from a registry, with tags, which are all that name it.
func (r *repository) deleteManifest(ctx context.Context, m backend.Manifest, tags ...string) error {
	err := r.deleteDigest(ctx, m.Digest)
	if isRefusal(err) && httpx.Status(err) != http.StatusMethodNotAllowed && len(tags) > 0 {
		err = r.deleteTagsFirst(ctx, m, tags, err)
	}
	return r.adviseDeletion(err, r.ref.WithDigest(m.Digest))
}

// deleteTagsFirst is for a registry that has refused to delete a manifest, as Google's does while it has tags.
func (r *repository) deleteTagsFirst(ctx context.Context, m backend.Manifest, tags []string, refusal error) (err error) {
	for _, tag := range tags {
		if err = r.deleteTagOnly(ctx, tag); err != nil {
			break
		}
	}
	if isRefusal(err) {
		err = refusal
	} else if err == nil {
		if err = r.deleteDigest(ctx, m.Digest); err == nil {
			return nil
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	for _, tag := range tags {
		err = errors.Join(err, r.putBack(ctx, tag, m, ""))
	}
	return err
}

func (r *repository) deleteDigest(ctx context.Context, d digest.Digest) error {
	return r.retry(ctx, "deleting manifest "+string(d), func() error { return r.oci().DeleteManifest(ctx, d) })
}

func (r *repository) adviseDeletion(err error, what Ref) error {
	if !isRefusal(err) {
		return err
	}
	return fmt.Errorf("%w; delete %s in the registry's own web console or API, or have deletion turned on there", err, what)
}

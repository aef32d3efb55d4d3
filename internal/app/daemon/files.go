package daemon

import (
	"bytes"
	"cmp"
	"io"
	"io/fs"
	"net/http"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/archive"
)

// maxFile bounds a file that is held in memory. Archives stream, and have no limit.
const maxFile = 64 << 20

func guestPath(r *http.Request) (string, error) {
	name := r.URL.Query().Get("path")
	if name == "" || strings.Contains(name, "\x00") {
		return "", invalidf("the request needs ?path= and a path in the guest")
	}
	return name, nil
}

func readFile(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	name, err := guestPath(r)
	if err != nil {
		return err
	}
	limit, err := strconv.ParseUint(cmp.Or(r.URL.Query().Get("limit"), strconv.Itoa(maxFile)), 10, 64)
	if err != nil {
		return invalidf("limit is a number of bytes")
	}
	content, err := s.ReadFile(r.Context(), name, int64(min(limit, maxFile)))
	if err != nil {
		return err
	}
	return respondWith(w, http.StatusOK, "application/octet-stream", content)
}

func writeFile(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	name, err := guestPath(r)
	if err != nil {
		return err
	}
	mode, err := strconv.ParseUint(cmp.Or(r.URL.Query().Get("mode"), "644"), 8, 9)
	if err != nil {
		return invalidf("mode is permission bits in octal, like 644")
	}
	content, size := io.Reader(r.Body), r.ContentLength
	if size < 0 { // a tar must know it first
		data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxFile))
		if err != nil {
			return invalidf("reading a file that has no Content-Length, of at most %d bytes: %w", maxFile, err)
		}
		content, size = bytes.NewReader(data), int64(len(data))
	}
	dir, tar, err := archive.OneFile(name, fs.FileMode(mode), size, content)
	if err != nil {
		return invalidf("%w", err)
	}
	return done(w, s.CopyIn(r.Context(), dir, tar))
}

func copyIn(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	name, err := guestPath(r)
	if err != nil {
		return err
	}
	return done(w, s.CopyIn(r.Context(), name, r.Body))
}

func copyOut(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	name, err := guestPath(r)
	if err != nil {
		return err
	}
	return streamTar(w, func(out io.Writer) error { return s.CopyOut(r.Context(), name, out) })
}

func listChanges(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	changes, err := s.Changes(r.Context())
	if err != nil {
		return err
	}
	return respond(w, http.StatusOK, changes)
}

func exportChanges(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return streamTar(w, func(out io.Writer) error { return s.ExportChanges(r.Context(), out) })
}

// streamTar breaks the connection if write fails part-way, so that the client
// cannot take half an archive for all of it.
func streamTar(w http.ResponseWriter, write func(io.Writer) error) error {
	w.Header().Set("Content-Type", "application/x-tar")
	out := &watchedWriter{Writer: w}
	err := write(out)
	if err != nil && out.used {
		panic(http.ErrAbortHandler)
	}
	return err
}

type watchedWriter struct {
	io.Writer
	used bool
}

func (w *watchedWriter) Write(p []byte) (int, error) {
	w.used = true
	return w.Writer.Write(p)
}

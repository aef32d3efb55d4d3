package daemon

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"io/fs"
	"math"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/archive"
	"github.com/sbxkit/sbxkit/sandbox"
)

// maxFile bounds what is held of a file in memory. A larger one streams.
const maxFile = 64 << 20

const octetStream, tarType = "application/octet-stream", "application/x-tar"

func guestPath(r *http.Request) (string, error) {
	name := r.URL.Query().Get("path")
	if name == "" || strings.Contains(name, "\x00") {
		return "", invalidf("the request needs ?path= and a path in the guest")
	}
	return name, nil
}

// readFile holds a file back until it is whole, so that a failure has its own
// reply. One that is too large for that streams.
func readFile(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	limit := q.number("limit", math.MaxInt64)
	if q.err != nil {
		return q.err
	}
	out := &heldWriter{to: w, limit: limit, path: q.path}
	if strings.HasPrefix(q.path, "~") {
		q.path = "./" + q.path // this route has no home
	}
	w.Header().Set("Content-Type", octetStream)
	switch err := s.ReadTo(r.Context(), q.path, out, sandbox.ReadOptions{}); {
	case out.size <= maxFile && err == nil:
		return respondWith(w, http.StatusOK, octetStream, out.held)
	case out.size > maxFile && err != nil:
		panic(http.ErrAbortHandler)
	default:
		return err
	}
}

// heldWriter passes nothing on until it has more than maxFile bytes.
type heldWriter struct {
	to          io.Writer
	path        string
	held        []byte
	size, limit int64
}

func (w *heldWriter) Write(p []byte) (_ int, err error) {
	if w.size+int64(len(p)) > w.limit {
		return 0, wire.Invalidf("%s is larger than %d bytes", w.path, w.limit)
	}
	w.held = append(w.held, p...)
	if w.size += int64(len(p)); w.size > maxFile {
		_, err = w.to.Write(w.held)
		w.held = nil
	}
	return len(p), err
}

func readContent(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	opts := sandbox.ReadOptions{Access: q.as, Offset: q.number("offset", 0), Length: q.number("length", 0)}
	if q.err != nil {
		return q.err
	}
	return stream(w, octetStream, func(out io.Writer) error { return s.ReadTo(r.Context(), q.path, out, opts) })
}

func writeFile(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	mode := q.mode("644")
	if q.err != nil {
		return q.err
	}
	content, size := io.Reader(r.Body), r.ContentLength
	if size < 0 { // a tar must know it first
		head, err := io.ReadAll(io.LimitReader(r.Body, maxFile+1))
		if err != nil {
			return invalidf("reading the file: %w", err)
		}
		content, size = io.MultiReader(bytes.NewReader(head), r.Body), int64(len(head))
	}
	dir, tar, err := archive.OneFile(q.path, mode, size, content)
	if err != nil {
		return invalidf("%w", err)
	}
	if r.ContentLength < 0 && size > maxFile {
		return done(w, replaceFrom(r.Context(), s, q.path, content, mode))
	}
	return done(w, s.CopyIn(r.Context(), dir, tar))
}

// replaceFrom replaces a file atomically with content of unknown size.
func replaceFrom(ctx context.Context, s *host.Sandbox, name string, content io.Reader, mode fs.FileMode) error {
	if !path.IsAbs(name) {
		name = "./" + name
	}
	next := name[:strings.LastIndexByte(name, '/')] + "/.sbx-copy-" + rand.Text()
	_, err := s.WriteFrom(ctx, next, content, sandbox.WriteOptions{Perm: mode})
	if err == nil {
		_, err = s.Move(ctx, next, name, sandbox.Access{})
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		_ = s.Remove(ctx, next, false, sandbox.Access{}) // it may never have been made
	}
	return err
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
	return stream(w, tarType, func(out io.Writer) error { return s.CopyOut(r.Context(), name, out) })
}

func listChanges(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return result[[]host.Change](w, http.StatusOK)(s.Changes(r.Context()))
}

func exportChanges(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return stream(w, tarType, func(out io.Writer) error { return s.ExportChanges(r.Context(), out) })
}

// stream breaks the connection if write fails part-way, so that the client
// cannot take half for the whole.
func stream(w http.ResponseWriter, mediaType string, write func(io.Writer) error) error {
	w.Header().Set("Content-Type", mediaType)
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

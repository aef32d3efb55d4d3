package daemon

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// pathQuery reads the parameters of a request on a path. Errors wait in err.
type pathQuery struct {
	url.Values
	path string
	as   sandbox.Access
	err  error
}

func newPathQuery(r *http.Request) *pathQuery {
	q := &pathQuery{Values: r.URL.Query()}
	q.path, q.err = guestPath(r)
	q.as = sandbox.Access{User: q.Get("user"), Restricted: q.flag("restricted")}
	return q
}

func (q *pathQuery) flag(name string) bool {
	on, err := strconv.ParseBool(cmp.Or(q.Get(name), strconv.FormatBool(q.Has(name))))
	if err != nil {
		q.err = invalidf("%s is true or false", name)
	}
	return on
}

func (q *pathQuery) number(name string, otherwise int64) int64 {
	n, err := strconv.ParseUint(cmp.Or(q.Get(name), strconv.FormatInt(otherwise, 10)), 10, 64)
	if err != nil {
		q.err = invalidf("%s is a whole number, from 0 up", name)
	}
	return int64(min(n, math.MaxInt64))
}

func (q *pathQuery) mode(otherwise string) fs.FileMode {
	mode, err := strconv.ParseUint(cmp.Or(q.Get("mode"), otherwise), 8, 9)
	if err != nil {
		q.err = invalidf("mode is permission bits in octal, like 644")
	}
	return fs.FileMode(mode)
}

// describe answers with what do returns, unless a parameter was wrong.
func (q *pathQuery) describe(w http.ResponseWriter, status int, do func() (sandbox.FileInfo, error)) error {
	if q.err != nil {
		return q.err
	}
	return result[sandbox.FileInfo](w, status)(do())
}

func statPath(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	return q.describe(w, http.StatusOK, func() (sandbox.FileInfo, error) { return s.Stat(r.Context(), q.path, q.as) })
}

func makeDir(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	mode := q.mode("0")
	return q.describe(w, http.StatusCreated, func() (sandbox.FileInfo, error) { return s.Mkdir(r.Context(), q.path, mode, q.as) })
}

func movePath(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	return q.describe(w, http.StatusOK, func() (sandbox.FileInfo, error) { return s.Move(r.Context(), q.path, q.Get("to"), q.as) })
}

func writeInPlace(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	opts := sandbox.WriteOptions{
		Access: q.as, Perm: q.mode("0"), Append: q.flag("append"), Chown: q.flag("chown"), DropXattrs: q.Get("dropXattrs"), Xattrs: map[string]string{},
	}
	for _, pair := range q.Values["xattr"] {
		name, value, _ := strings.Cut(pair, "=")
		opts.Xattrs[name] = value
	}
	return q.describe(w, http.StatusOK, func() (sandbox.FileInfo, error) { return s.WriteFrom(r.Context(), q.path, r.Body, opts) })
}

func listDir(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	depth := q.number("depth", 1)
	if q.err != nil {
		return q.err
	}
	return result[[]sandbox.FileInfo](w, http.StatusOK)(s.List(r.Context(), q.path, int(depth), q.as))
}

func removePath(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	recursive := q.flag("recursive")
	if q.err != nil {
		return q.err
	}
	return done(w, s.Remove(r.Context(), q.path, recursive, q.as))
}

// watchDir takes each value in the request as a call of Sync.
func watchDir(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	q := newPathQuery(r)
	opts := sandbox.WatchOptions{Access: q.as, Recursive: q.flag("recursive"), WithInfo: q.flag("info")}
	c, err := converse(w, r, nil)
	if err != nil {
		return err
	}
	if q.err != nil {
		return c.end(nil, q.err)
	}
	watcher, err := s.Watch(c.ctx, q.path, opts)
	if err != nil {
		return c.end(nil, err)
	}
	defer watcher.Close()
	c.begin()
	c.listen(func() error {
		for {
			if err := c.in.next(&struct{}{}); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			_ = watcher.Sync() // Next reports the watch's end
		}
	})
	for {
		event, err := watcher.Next()
		if errors.Is(err, io.EOF) {
			return c.end(httpapi.WatchEvent{End: true}, nil)
		} else if err != nil {
			failure, _ := httpapi.NewError(err)
			return c.end(httpapi.WatchEvent{Error: failure}, err)
		}
		_ = c.send(httpapi.WatchEvent{Event: &event}) // a failure ends the watch
	}
}

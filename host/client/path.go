package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"slices"

	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// onPath returns the URL of a route for a path. more holds further parameters: a name, then its value.
func (s *Sandbox) onPath(route, path string, as sandbox.Access, more ...any) string {
	query := url.Values{}
	for pair := range slices.Chunk(append(more, "path", path, "user", as.User, "restricted", as.Restricted), 2) {
		query.Add(fmt.Sprint(pair[0]), fmt.Sprint(pair[1]))
	}
	return s.at(route + "?" + query.Encode())
}

func octal(perm fs.FileMode) string { return fmt.Sprintf("%o", perm.Perm()) }

// Stat describes a file. It does not follow a symlink at the end of path.
func (s *Sandbox) Stat(ctx context.Context, path string, as sandbox.Access) (info sandbox.FileInfo, err error) {
	err = s.client.call(ctx, http.MethodGet, s.onPath("/stat", path, as), nil, &info)
	return info, err
}

// List describes what is in a directory, to a depth of at least 1.
func (s *Sandbox) List(ctx context.Context, path string, depth int, as sandbox.Access) (all []sandbox.FileInfo, err error) {
	err = s.client.call(ctx, http.MethodGet, s.onPath("/dir", path, as, "depth", depth), nil, &all)
	return all, err
}

// Mkdir makes a directory and its missing parents. If path exists, the error is fs.ErrExist.
func (s *Sandbox) Mkdir(ctx context.Context, path string, perm fs.FileMode, as sandbox.Access) (info sandbox.FileInfo, err error) {
	err = s.client.call(ctx, http.MethodPost, s.onPath("/dir", path, as, "mode", octal(perm)), nil, &info)
	return info, err
}

// Move renames a file or directory, and makes the missing parents of to.
func (s *Sandbox) Move(ctx context.Context, from, to string, as sandbox.Access) (info sandbox.FileInfo, err error) {
	err = s.client.call(ctx, http.MethodPost, s.onPath("/move", from, as, "to", to), nil, &info)
	return info, err
}

// Remove removes a file or an empty directory, or with recursive, whatever is there.
func (s *Sandbox) Remove(ctx context.Context, path string, recursive bool, as sandbox.Access) error {
	return s.client.call(ctx, http.MethodDelete, s.onPath("/file", path, as, "recursive", recursive), nil, nil)
}

// ReadTo copies a file of any size to w.
func (s *Sandbox) ReadTo(ctx context.Context, path string, w io.Writer, opts sandbox.ReadOptions) error {
	return s.client.transfer(ctx, http.MethodGet, s.onPath("/content", path, opts.Access, "offset", opts.Offset, "length", opts.Length), nil, w)
}

// WriteFrom copies content of any size into a file, in place.
func (s *Sandbox) WriteFrom(ctx context.Context, path string, content io.Reader, opts sandbox.WriteOptions) (info sandbox.FileInfo, err error) {
	more := []any{"mode", octal(opts.Perm), "append", opts.Append, "chown", opts.Chown, "dropXattrs", opts.DropXattrs}
	for name, value := range opts.Xattrs {
		more = append(more, "xattr", name+"="+value)
	}
	var reply bytes.Buffer
	if err := s.client.transfer(ctx, http.MethodPut, s.onPath("/content", path, opts.Access, more...), io.NopCloser(content), &reply); err != nil {
		return info, err
	}
	err = json.Unmarshal(reply.Bytes(), &info)
	return info, err
}

// Watch returns once changes in a directory are being noted. It lasts until ctx
// ends, or the Watcher is closed.
func (s *Sandbox) Watch(ctx context.Context, path string, opts sandbox.WatchOptions) (sandbox.Watcher, error) {
	ctx, cancel := context.WithCancel(ctx)
	body, syncs := io.Pipe()
	context.AfterFunc(ctx, func() { body.Close() })
	events, err := s.client.open(ctx, http.MethodPost, s.onPath("/watch", path, opts.Access, "recursive", opts.Recursive, "info", opts.WithInfo), body)
	if err != nil {
		cancel()
		return nil, err
	}
	context.AfterFunc(ctx, func() { events.Close() })
	return &watcher{ctx, cancel, s.client, json.NewDecoder(events), syncs}, nil
}

type watcher struct {
	ctx    context.Context
	cancel func()
	client *Client
	events *json.Decoder
	syncs  io.Writer
}

func (w *watcher) Next() (none sandbox.FileEvent, err error) {
	for {
		var line httpapi.WatchEvent
		switch err := w.events.Decode(&line); {
		case err != nil:
			return none, w.client.lost(w.ctx, err)
		case line.Error != nil:
			return none, line.Error
		case line.End:
			return none, io.EOF
		case line.Event != nil:
			return *line.Event, nil
		}
	}
}

func (w *watcher) Sync() error {
	if _, err := io.WriteString(w.syncs, "{}\n"); err != nil {
		return w.client.lost(w.ctx, err)
	}
	return nil
}

func (w *watcher) Close() error {
	w.cancel()
	return nil
}

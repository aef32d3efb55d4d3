package guest

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	// maxEntries and maxBytes bound one export.
	maxEntries = 4_000_000
	maxBytes   = 1 << 40
	// maxChanges and maxChangeBytes bound a list that is held in memory.
	maxChanges     = 1_000_000
	maxChangeBytes = 128 << 20
)

// ReadFile returns a file's content, or an error if it has more than limit bytes.
func (c *Client) ReadFile(ctx context.Context, name string, limit int64) ([]byte, error) {
	var content bytes.Buffer
	err := c.receive(ctx, wire.OpExport, &wire.Export{Scope: wire.ScopeContent, Path: name}, limit, &content)
	if errors.Is(err, errTooLong) {
		err = wire.Invalidf("%s is larger than %d bytes", name, limit)
	}
	return content.Bytes(), err
}

// CopyOut writes a file or directory as a tar, under its own last element.
func (c *Client) CopyOut(ctx context.Context, name string, w io.Writer) error {
	if path.Clean(name) == "/" {
		return c.ExportRoot(ctx, w)
	}
	return c.exportTar(ctx, wire.Export{Scope: wire.ScopeTree, Path: name}, w)
}

// ExportRoot writes the root filesystem, without what is mounted on it, as a tar.
func (c *Client) ExportRoot(ctx context.Context, w io.Writer) error {
	return c.exportTar(ctx, wire.Export{Scope: wire.ScopeRoot}, w)
}

// ExportLayer ends a build step's processes, flushes its drives, and writes what
// it changed as an uncompressed OCI layer.
func (c *Client) ExportLayer(ctx context.Context, w io.Writer) error {
	return c.exportTar(ctx, wire.Export{Scope: wire.ScopeLayer}, w)
}

// ExportChanges writes what was changed in the overlay at dir as an uncompressed OCI layer.
func (c *Client) ExportChanges(ctx context.Context, dir string, w io.Writer) error {
	return c.exportTar(ctx, wire.Export{Scope: wire.ScopeChanges, Path: dir}, w)
}

// Change is one difference between an overlay and the drive below it.
type Change struct {
	Path string // relative
	Kind wire.Change
	Dir  bool
}

// Changes lists what was changed in the overlay at dir. A directory is not
// listed for changes inside it.
func (c *Client) Changes(ctx context.Context, dir string) ([]Change, error) {
	var changes []Change
	held := 0
	err := c.export(ctx, wire.Export{Scope: wire.ScopeChanges, Path: dir, NoData: true}, func(e *wire.Entry, _ *wire.Messages) error {
		if held += len(e.Path); len(changes) == maxChanges || held > maxChangeBytes {
			return errors.New("there are too many changes to list: ask for them as a tar")
		}
		if dir := e.Mode&unix.S_IFMT == unix.S_IFDIR; !dir || e.Change != wire.Modified {
			changes = append(changes, Change{Path: e.Path, Kind: e.Change, Dir: dir})
		}
		return nil
	})
	return changes, err
}

func (c *Client) exportTar(ctx context.Context, request wire.Export, w io.Writer) error {
	out := tar.NewWriter(w)
	layer := request.Scope == wire.ScopeLayer || request.Scope == wire.ScopeChanges
	err := c.export(ctx, request, func(e *wire.Entry, m *wire.Messages) error {
		header, err := toHeader(e, layer)
		if err != nil {
			return err
		}
		if err := out.WriteHeader(header); err != nil {
			return fmt.Errorf("archiving %q: %w", e.Path, err)
		}
		return m.CopyData(out, header.Size)
	})
	if err != nil {
		return err
	}
	return out.Close()
}

// export calls each for every entry that passes checkEntry.
func (c *Client) export(ctx context.Context, request wire.Export, each func(*wire.Entry, *wire.Messages) error) error {
	return c.withStream(ctx, wire.OpExport, &request, func(m *wire.Messages) error {
		var total int64
		order := newWalkOrder()
		for range maxEntries {
			kind, payload, err := m.Receive()
			if err != nil || kind == wire.KindDone {
				return err
			}
			if kind != wire.KindEntry {
				return wire.Unexpected(kind)
			}
			var e wire.Entry
			if err := errors.Join(wire.Decode(payload, &e), checkEntry(&e), order.check(&e)); err != nil {
				return err
			}
			if total += e.Size; total > maxBytes {
				return fmt.Errorf("the files come to more than %d bytes", int64(maxBytes))
			}
			if err := each(&e, m); err != nil {
				return err
			}
		}
		return fmt.Errorf("there are more than %d files", maxEntries)
	})
}

// CopyIn unpacks a tar as cp would: inside name if that is a directory or ends
// with a slash, and otherwise with its one top entry renamed. user owns the files.
func (c *Client) CopyIn(ctx context.Context, name, user string, r io.Reader) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	return c.withStream(ctx, wire.OpImport, &wire.Import{Path: name, User: user}, func(m *wire.Messages) error {
		go func() {
			if err := sendTar(m, tar.NewReader(r)); err != nil {
				cancel(errkind.Mark(fmt.Errorf("reading the files to copy: %w", err), errkind.ErrRefused))
			}
		}()
		_, err := m.Expect(wire.KindDone)
		return err
	})
}

// sendTar returns only the archive's own errors. If the agent stops listening,
// its reply says why.
func sendTar(m *wire.Messages, in *tar.Reader) error {
	buf := make([]byte, wire.Chunk)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			_ = m.Send(wire.KindEnd, nil)
			return nil
		}
		if err != nil {
			return err
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		entry, err := toEntry(header)
		if err != nil {
			return err
		}
		listening := m.Send(wire.KindEntry, wire.Encode(entry)) == nil
		for left := entry.Size; left > 0 && listening; left -= wire.Chunk {
			n, err := io.ReadFull(in, buf[:min(left, wire.Chunk)])
			if err != nil {
				return err
			}
			listening = m.Send(wire.KindData, buf[:n]) == nil
		}
		if !listening {
			return nil
		}
	}
}

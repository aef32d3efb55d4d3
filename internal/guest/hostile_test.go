package guest_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

type script struct{ io.Reader }

func (script) Write(p []byte) (int, error) { return len(p), nil }
func (script) Close() error                { return nil }
func (script) CloseWrite() error           { return nil }

// answering returns the client of an agent that gives the same reply to everything.
func answering(reply []byte) *guest.Client {
	return guest.NewClient(func(context.Context, []byte) (wire.Conn, error) { return script{bytes.NewReader(reply)}, nil })
}

func message(kind wire.Kind, payload []byte) []byte {
	var buf bytes.Buffer
	_ = wire.NewMessages(&buf).Send(kind, payload)
	return buf.Bytes()
}

func entries(all ...wire.Entry) (reply []byte) {
	for _, e := range all {
		reply = append(reply, message(wire.KindEntry, wire.Encode(&e))...)
	}
	return append(reply, message(wire.KindDone, nil)...)
}

func file(name string) wire.Entry { return wire.Entry{Path: name, Mode: unix.S_IFREG} }
func dir(name string) wire.Entry  { return wire.Entry{Path: name, Mode: unix.S_IFDIR} }
func link(name string) wire.Entry { return wire.Entry{Path: name, Mode: unix.S_IFLNK, Link: "/etc"} }

func TestExportRefusesEscapes(t *testing.T) {
	hardLink := func(name, target string) wire.Entry {
		return wire.Entry{Path: name, Mode: unix.S_IFREG, HardLink: true, Link: target}
	}
	for name, reply := range map[string][]byte{
		"parent":                       entries(file("../x")),
		"absolute":                     entries(file("/x")),
		"unclean":                      entries(dir("a"), file("a/../../x")),
		"behind a symlink":             entries(link("a"), file("a/passwd")),
		"over a symlink":               entries(link("a"), dir("a"), file("a/passwd")),
		"back to a symlink":            entries(link("a"), dir("b"), file("a/passwd")),
		"a symlink as the root":        entries(link("."), file("passwd")),
		"a hard link out":              entries(hardLink("a", "../x")),
		"a hard link behind a symlink": entries(link("a"), hardLink("b", "a/passwd")),
		"a hard link to nothing sent":  entries(hardLink("b", "secret")),
		"a negative size":              entries(wire.Entry{Path: "a", Mode: unix.S_IFREG, Size: -1}),
		"less data than promised":      entries(wire.Entry{Path: "a", Mode: unix.S_IFREG, Size: 9}),
	} {
		if err := answering(reply).CopyOut(t.Context(), "/x", io.Discard); !errors.Is(err, wire.ErrProtocol) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	honest := entries(dir("."), dir("a"), file("a/x"), file("a-b"), hardLink("b", "a/x"), link("c"))
	if err := answering(honest).CopyOut(t.Context(), "/x", io.Discard); err != nil {
		t.Errorf("an honest tree: %v", err)
	}
}

func TestGuestTextCannotDriveATerminal(t *testing.T) {
	reply := message(wire.KindError, wire.Encode(&wire.Failure{Message: "\x1b]0;title\a\u009b" + strings.Repeat("x", 1<<20)}))
	_, err := answering(reply).Lookup(t.Context(), "")
	if text := err.Error(); strings.ContainsAny(text, "\x1b\a\u009b") || len(text) > 10<<10 {
		t.Errorf("got %d bytes: %.40q", len(text), text)
	}
}

func TestOlderAgentIsNamed(t *testing.T) {
	reply := message(wire.KindError, wire.Encode(&wire.Failure{Errno: uint32(unix.ENOSYS)}))
	if err := answering(reply).Flush(t.Context(), 0, 0); err == nil || !strings.Contains(err.Error(), "build the template again") {
		t.Errorf("got %v", err)
	}
}

func FuzzReplies(f *testing.F) {
	f.Add(entries(dir("a"), file("a/x"), link("b"), wire.Entry{Path: "c", Change: wire.Deleted}))
	f.Add(append(message(wire.KindData, []byte("output")), message(wire.KindDone, wire.Encode(&wire.Exit{Code: 3}))...))
	f.Fuzz(func(t *testing.T, reply []byte) {
		const limit = 4
		client := answering(reply)
		var output, archive bytes.Buffer
		exit, err := client.Exec(t.Context(), guest.Command{Argv: []string{"x"}, Stdout: &output, Stderr: &output, MaxOutput: limit})
		if output.Len() > limit || err == nil && exit.Code != exit.Code&0xff {
			t.Errorf("exec gave %d bytes and status %d", output.Len(), exit.Code)
		}
		if content, _ := client.ReadFile(t.Context(), "x", limit); len(content) > limit {
			t.Errorf("a read gave %d bytes", len(content))
		}
		changes, _ := client.Changes(t.Context(), "x")
		for _, c := range changes {
			if !filepath.IsLocal(c.Path) || c.Kind > wire.Deleted {
				t.Errorf("listed %+v", c)
			}
		}
		_ = client.ExportChanges(t.Context(), "x", &archive) // a part of a tar must be safe too
		links := map[string]bool{}
		for r := tar.NewReader(&archive); ; {
			h, err := r.Next()
			if err != nil {
				break
			}
			if !filepath.IsLocal(h.Name) {
				t.Fatalf("archived %q", h.Name)
			}
			for name := path.Clean(h.Name); name != "."; name = path.Dir(name) {
				if links[name] {
					t.Fatalf("%q is behind the symlink %q", h.Name, name)
				}
			}
			links[h.Name] = h.Typeflag == tar.TypeSymlink
		}
	})
}

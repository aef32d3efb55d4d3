package files

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// add unpacks an archive into /dest as ADD does, and returns the layer.
func add(t *testing.T, archive []byte) (*bytes.Buffer, error) {
	tree := Memory{"/a.tar": string(archive)}
	info, _ := tree.Lstat("/a.tar")
	var layer bytes.Buffer
	w := NewWriter(&layer, Memory(nil))
	_, err := w.unpack(t.Context(), Source{Name: "/a.tar", Open: tree.Open, Entries: []Entry{{Info: info, Path: "/a.tar"}}}, "/dest")
	return &layer, err
}

func headerOnly(t *testing.T, header tar.Header) []byte {
	var out bytes.Buffer
	if err := tar.NewWriter(&out).WriteHeader(&header); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func TestArchivesPastALimitAreRefusedFromTheirHeaders(t *testing.T) {
	for name, archive := range map[string][]byte{
		"size":   headerOnly(t, tar.Header{Name: "bomb", Size: rootfs.MaxUnpacked + 1}),
		"path":   headerOnly(t, tar.Header{Name: strings.Repeat("d/", rootfs.MaxPath) + "f"}),
		"second": append(headerOnly(t, tar.Header{Name: "first"}), headerOnly(t, tar.Header{Name: "bomb", Size: 1<<63 - 1})...),
	} {
		_, err := add(t, archive)
		for _, err := range []error{err, Outline(t.Context(), io.Discard, bytes.NewReader(archive))} {
			if !errors.Is(err, rootfs.ErrLimit) {
				t.Errorf("%s: %.200v", name, err)
			}
		}
	}
}

func TestDirectoriesMadeOnTheWayCount(t *testing.T) {
	w := NewWriter(io.Discard, Memory(nil))
	w.nameBytes = rootfs.MaxMetadata - 100
	if _, err := w.MkdirAll(strings.Repeat("/d", 20)); !errors.Is(err, rootfs.ErrLimit) {
		t.Error(err)
	}
}

func TestEndlessPaddingCanBeCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reads := 0
	zeros := readerFunc(func(p []byte) (int, error) {
		if reads++; reads == 10 {
			cancel()
		}
		clear(p)
		return len(p), nil
	})
	if err := Outline(ctx, io.Discard, zeros); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

// Whatever is accepted gives a tar that reads, and ADD's names stay inside the root.
func FuzzArchive(f *testing.F) {
	f.Add([]byte(testimage.Tar(f, testimage.File("etc/passwd", "app:x:1:1"), testimage.Symlink("l", "../.."), testimage.File("l/f", "x"))))
	f.Fuzz(func(t *testing.T, archive []byte) {
		for in := tar.NewReader(bytes.NewReader(archive)); ; {
			if header, err := in.Next(); err != nil {
				break
			} else if header.Size > 1<<20 {
				t.Skip("its holes would be written out")
			}
		}
		var outline bytes.Buffer
		if Outline(t.Context(), &outline, bytes.NewReader(archive)) == nil {
			namesIn(t, &outline)
		}
		if layer, err := add(t, archive); err == nil {
			layer.Write(make([]byte, 2048)) // the last file's padding, and the end
			for _, name := range namesIn(t, layer) {
				if !filepath.IsLocal(name) {
					t.Errorf("the layer holds %q", name)
				}
			}
		}
	})
}

func namesIn(t *testing.T, layer io.Reader) (names []string) {
	for in := tar.NewReader(layer); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return names
		} else if err != nil {
			t.Fatal(err)
		}
		names = append(names, header.Name)
	}
}

func FuzzOwnerAndMode(f *testing.F) {
	f.Add("app:staff", "app:x:1000:1001::/:\nstaff:x:50:\n")
	f.Add("u=rwX,go-w+t", "")
	f.Fuzz(func(t *testing.T, spec, accounts string) {
		if owner, err := LookupOwner(Memory{"/etc/passwd": accounts, "/etc/group": accounts}, spec); err == nil && uint64(owner.UID|owner.GID)>>32 != 0 {
			t.Errorf("the owner is %+v", owner)
		}
		if chmod, err := ParseChmod(spec); err == nil && chmod(newDir(Owner{}))&^0o7777 != 0 {
			t.Errorf("the mode is %o", chmod(newDir(Owner{})))
		}
	})
}

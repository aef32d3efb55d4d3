package rootfs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// refusal returns Write's error, and checks that the file it was to replace is whole.
func refusal(ctx context.Context, t *testing.T, layers ...rootfs.Layer) error {
	t.Helper()
	path := filepath.Join(t.TempDir(), "fs")
	if err := os.WriteFile(path, []byte("before"), 0o644); err != nil {
		t.Fatal(err)
	}
	_, err := rootfs.Write(ctx, path, layers, rootfs.Options{Inventory: true})
	if err == nil {
		t.Fatal("no error")
	}
	if string(fatal.Must(os.ReadFile(path))) != "before" || len(fatal.Must(os.ReadDir(filepath.Dir(path)))) != 1 {
		t.Error("the old file changed, or there is litter")
	}
	return err
}

func TestRefusedEntriesAreNamed(t *testing.T) {
	for want, layer := range map[string]entries{
		`"f/x": its parent "/f" is not a directory`:     {file("f", ""), file("f/x", "")},
		`"h": it is a hard link to "no", which does n`:  {hardLink("h", "no")},
		`"h": it is a hard link to "d", which is a dir`: {dir("d"), hardLink("h", "d")},
		`"a/x": following "/a": too many levels`:        {symlink("a", "a"), file("a/x", "")},
		`"l": a symlink's target`:                       {symlink("l", "")},
		`".": the root must be a directory`:             {symlink(".", "x")},
		`"u": user or group id`:                         {file("u", "").WithOwner(1<<32-1, 0)},
		`"x": its extended attributes take`:             {file("x", "").WithXattr("user.x", strings.Repeat("v", 5000))},
		`"dev": device number`:                          {testimage.Special("dev", tar.TypeChar, 1<<32+1, 0)},
		`"v": tar entries of type 'V'`:                  {testimage.Special("v", 'V', 0, 0)},
		`"l/x": a symlink leads it under ".wh.y"`:       {symlink("l", ".wh.y"), file("l/x", "")},
	} {
		err := refusal(t.Context(), t, stack(t, nil, layer)...)
		if !strings.Contains(err.Error(), "layer 2 of 2: "+want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// source is a layer that can be opened once.
type source struct{ io.Reader }

func (s source) Open() (io.ReadCloser, error) { return io.NopCloser(s), nil }

func TestDamagedLayers(t *testing.T) {
	plain := testimage.Tar(t, file("f", strings.Repeat("content", 1000)))
	packed := gzipped(plain)
	flipped := bytes.Clone(packed)
	flipped[len(flipped)-6] ^= 1
	for want, layer := range map[string]testimage.Layer{
		`"f": unexpected EOF`: plain[:3000],
		"unexpected EOF":      packed[:len(packed)-3],
		"invalid checksum":    flipped,
		"invalid tar header":  bytes.Repeat([]byte("not a tar"), 100),
		"compressed with xz":  []byte("\xfd7zXZ\x00\x00\x04 and so on"),
		"window size":         []byte("\x28\xb5\x2f\xfd\x00\xa0\x01\x00\x00"),
	} {
		if err := refusal(t.Context(), t, layer); !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}

	wrongDigest := errors.New("wrong digest")
	for _, layer := range []testimage.Layer{plain, packed, flipped, nil} {
		r := io.MultiReader(bytes.NewReader(layer), iotest.ErrReader(wrongDigest))
		if err := refusal(t.Context(), t, source{r}); !errors.Is(err, wrongDigest) {
			t.Errorf("got %v, want the source's own error", err)
		}
	}
}

// endless yields zeros, and calls itself first.
type endless func()

func (e endless) Read(p []byte) (int, error) {
	e()
	clear(p)
	return len(p), nil
}

func claiming(size int64, then endless) source {
	var header bytes.Buffer
	if err := tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "bomb", Size: size}); err != nil {
		panic(err)
	}
	return source{io.MultiReader(&header, then)}
}

func TestCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err := refusal(ctx, t, claiming(rootfs.MaxUnpacked/2, endless(cancel))); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestLimits(t *testing.T) {
	deep := strings.Repeat("d/", 1500)
	var deepTrees entries
	for i := range 70 {
		deepTrees = append(deepTrees, file(fmt.Sprint(i, "/", deep, "f"), ""))
	}
	maze := entries{dir("0")}
	for i := range 39 {
		maze = append(maze, symlink(fmt.Sprint(i+1), strings.Repeat(strings.Repeat("n", 200)+"/../", 20)+fmt.Sprint(i)))
	}
	maze = append(maze, slices.Repeat(entries{marker("39/.wh.f")}, 2000)...)
	for name, layers := range map[string][]rootfs.Layer{
		"symlinks followed": stack(t, maze),
		"all paths":         stack(t, deepTrees),
		"layers":            make([]rootfs.Layer, rootfs.MaxLayers+1),
		"name":              stack(t, entries{file(strings.Repeat("n", 256), "")}),
		"path":              stack(t, entries{file(deep+deep+"f", "")}),
		"resolved path":     stack(t, entries{symlink("l", deep), file("l/"+deep+"f", "")}),
		"bomb":              {claiming(rootfs.MaxUnpacked+1, func() {})},
		"huge bomb":         {testimage.Tar(t, file("f", "x")), claiming(1<<63-1, func() {})},
	} {
		if err := refusal(t.Context(), t, layers...); !errors.Is(err, rootfs.ErrLimit) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestOutputMustBeAFile(t *testing.T) {
	for path, want := range map[string]string{t.TempDir(): "not a regular file", t.TempDir() + "/no/fs": "no such file or directory"} {
		if _, err := rootfs.Write(t.Context(), path, nil, rootfs.Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

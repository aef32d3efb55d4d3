package sparse_test

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

// holey returns a 16 MiB file that starts and ends with a hole.
func holey(t *testing.T) (path string, content []byte) {
	t.Helper()
	path, content = filepath.Join(t.TempDir(), "src"), make([]byte, 16<<20)
	f, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	for _, offset := range []int64{1 << 20, 9<<20 - 2} {
		copy(content[offset:], "data")
		_, werr := f.WriteAt([]byte("data"), offset)
		err = errors.Join(err, werr)
	}
	if err := errors.Join(err, f.Truncate(int64(len(content))), f.Close()); err != nil {
		t.Fatal(err)
	}
	return path, content
}

func TestCopyKeepsBytesAndHoles(t *testing.T) {
	src, want := holey(t)
	dst := src + ".copy"
	if err := errors.Join(os.WriteFile(dst, []byte("stale"), 0o600), sparse.Copy(dst, src)); err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(dst); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("the copy differs: %v", err)
	}
	var st syscall.Stat_t
	if err := syscall.Stat(dst, &st); err != nil || st.Blocks*512 > 8<<20 {
		t.Errorf("the copy occupies %d bytes: %v", st.Blocks*512, err)
	}
}

func TestCopyOntoItselfLosesNothing(t *testing.T) {
	src, want := holey(t)
	if err := sparse.Copy(src, src); err == nil {
		t.Error("no error")
	}
	if got, err := os.ReadFile(src); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the file changed: %v", err)
	}
}

func TestCloneWorksOrLeavesNothing(t *testing.T) {
	src, want := holey(t)
	dst := src + ".clone"
	err := sparse.Clone(dst, src)
	got, readErr := os.ReadFile(dst)
	cloned := err == nil && bytes.Equal(got, want)
	refused := errors.Is(err, errors.ErrUnsupported) && errors.Is(readErr, fs.ErrNotExist)
	if !cloned && !refused {
		t.Errorf("Clone: %v; reading the clone: %v", err, readErr)
	}
}

package ext4_test

import (
	"bytes"
	"crypto/sha256"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// checkReopen expects that reopening a filesystem and finishing it changes nothing.
func checkReopen(t *testing.T, path string) {
	t.Helper()
	f := fatal.Must(os.OpenFile(path, os.O_RDWR, 0))
	defer f.Close()
	sum := func() []byte {
		h := sha256.New()
		fatal.Must(io.Copy(h, io.NewSectionReader(f, 0, ext4.MaxSize)))
		return h.Sum(nil)
	}
	before := sum()
	w, root, err := ext4.Reopen(f)
	if err == nil {
		_, err = w.Finish(root)
	}
	if err != nil || !bytes.Equal(sum(), before) {
		t.Fatalf("it is another filesystem once reopened: %v", err)
	}
}

func TestReopenSurvivesDamage(t *testing.T) {
	path := write(t, ext4.Options{}, func(w *ext4.Writer) children {
		striped := file(w, bytes.Repeat(append(make([]byte, 8191), 1), 5))
		striped.Xattrs = map[string]string{"user.large": strings.Repeat("v", 200)}
		link := &ext4.Node{Mode: fs.ModeSymlink | 0o777, Target: strings.Repeat("t", 100)}
		return children{"d": dir(children{"striped": striped}), "link": link}
	})
	good := fatal.Must(os.ReadFile(path))
	f := fatal.Must(os.OpenFile(path, os.O_RDWR, 0))
	defer f.Close()
	refused := 0
	for at, b := range good {
		if b == 0 || b == 't' || b == 'v' {
			continue
		}
		for _, damaged := range []byte{0, 2, 0xff} {
			fatal.Must(f.WriteAt([]byte{damaged}, int64(at)))
			if _, _, err := ext4.Reopen(f); err != nil {
				refused++
				fatal.Must(f.WriteAt([]byte{b}, int64(at)))
			} else {
				fatal.Must(f.WriteAt(good, 0))
			}
		}
	}
	if refused == 0 {
		t.Error("no damage was noticed")
	}
}

//go:build soak

package rootfs_test

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// Layers that never end, each made to cost the most memory in its own way.
func TestSoakEndlessLayersAreRefusedUnder1GiB(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(7 << 30 / 10)) // as sbxbuild sets it under that cap
	deep, padding := strings.Repeat("d/", 1000), strings.Repeat("n", 240)
	for name, next := range map[string]func(i int) testimage.Entry{
		"files":       func(i int) testimage.Entry { return file(fmt.Sprint(i), "") },
		"directories": func(i int) testimage.Entry { return file(fmt.Sprint(i, "/", deep, "f"), "") },
		"long names":  func(i int) testimage.Entry { return dir(fmt.Sprint(padding, i)) },
		"symlinks":    func(i int) testimage.Entry { return symlink(fmt.Sprint(i), deep) },
		"attributes":  func(i int) testimage.Entry { return dir(fmt.Sprint(i)).WithXattr("user.a", "b") },
		"one name":    func(int) testimage.Entry { return marker(".wh.f") },
	} {
		t.Run(name, func(t *testing.T) {
			r, w := io.Pipe()
			defer r.Close()
			go func() {
				out := tar.NewWriter(w)
				for i := 0; ; i++ {
					if entry := next(i); out.WriteHeader(&entry.Header) != nil {
						return
					}
				}
			}()
			if err := refusal(t.Context(), t, testimage.Layer{}, source{r}); !errors.Is(err, rootfs.ErrLimit) {
				t.Error(err)
			}
			var usage syscall.Rusage
			if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil || usage.Maxrss > 1<<20 {
				t.Error("over 1 GiB", err)
			}
			t.Logf("the process has had %d MiB", usage.Maxrss>>10)
		})
	}
}

package overlay

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// serverName is what ps shows for a view's server. Its arguments are the view's
// directory and the number of files to keep, and its input the changed ranges.
const serverName = "sbx-overlay"

// The descriptors that a server inherits.
const (
	dirFD = lazyfs.FirstFD + iota
	baseFD
	pagesFD
	keepFD
)

const (
	// warmBytes of the hot set cover a restore up to ready. More would take the CPU from it.
	warmBytes = 4 << 20
	// readAround costs about as much to copy as a round trip does.
	readAround = 32 << 10
)

func init() {
	reexec.Register(serverName, func() int {
		if err := serverMain(os.Args[1], os.Args[2]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	})
}

func place(dir string) lazyfs.Place {
	return lazyfs.Place{Dir: dir, Mount: filepath.Join(dir, "mount")}
}

// serve starts the server, and returns when the file is there.
func (v *View) serve(ctx context.Context, spec *Spec, pages *os.File) error {
	base, err := os.Open(spec.Base)
	if err != nil {
		return err
	}
	defer base.Close()
	hold, err := flock.Open(v.dir, flock.Shared)
	if err != nil {
		return err
	}
	defer hold.Close()
	launch := lazyfs.Launch{Name: serverName, Files: []*os.File{hold, base, pages}}
	for _, f := range spec.Keep {
		if f != nil {
			launch.Files = append(launch.Files, f)
		}
	}
	launch.Args = []string{v.dir, strconv.Itoa(len(launch.Files) - (keepFD - dirFD))}
	for _, r := range spec.Changed {
		launch.Input = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(launch.Input, uint64(r.Offset)), uint64(r.Length))
	}
	if v.Watch, err = place(v.dir).Connect(ctx, launch, false); err != nil {
		return err
	}
	v.Path = filepath.Join(place(v.dir).Mount, snapshotfmt.FileMemory)
	go warm(v.Path, spec.HotFile)
	return nil
}

// warm fills the page cache while the VMM starts. These reads are few and overlap,
// where each of the guest's faults would wait for a round trip to the server.
func warm(path, hotFile string) {
	f, err := os.Open(path)
	if err != nil {
		return
	}
	defer f.Close()
	prefetch.Ranges(f, sparse.Union(prefetch.HotMemory(hotFile, warmBytes), readAround))
}

func serverMain(dir, kept string) error {
	count, err := strconv.Atoi(kept)
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	for fd := dirFD; fd < keepFD+count; fd++ {
		if syscall.CloseOnExec(fd); fd >= keepFD {
			go watch(fd, fail)
		}
	}
	input, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	base := os.NewFile(baseFD, "the template's memory")
	memory := &sparse.Layered{Base: base, Top: os.NewFile(pagesFD, "the changed pages")}
	for ; len(input) >= 16; input = input[16:] {
		memory.Changed = append(memory.Changed, sparse.Range{Offset: int64(binary.LittleEndian.Uint64(input)), Length: int64(binary.LittleEndian.Uint64(input[8:]))})
	}
	info, err := base.Stat()
	if err != nil {
		return err
	}
	readAhead := readAround
	if sparse.OnFUSE(base) { // a needless read may be a download
		readAhead = snapshotfmt.PageSize
	}
	err = place(dir).ServeFile(ctx, lazyfs.File{Name: snapshotfmt.FileMemory, Size: info.Size(), ReaderAt: memory}, readAhead)
	// A handle that is still open clears the directory when it is closed.
	return errors.Join(err, syscall.Close(dirFD), Clear(dir))
}

// watch fails the view with the lazy template under it. It leaves the reason
// unread, for whoever else has that Watch.
func watch(fd int, fail context.CancelCauseFunc) {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return
	}
	for {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	reason, text := "the template's page server has ended", make([]byte, 4096)
	if n, _, _ := unix.Recvfrom(fd, text, unix.MSG_PEEK|unix.MSG_DONTWAIT); n > 0 {
		reason = strings.TrimSpace(string(text[:n]))
	}
	fail(errors.New(reason))
}

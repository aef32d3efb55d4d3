package qemu

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// window is the most memory that is read at once. A window is aligned, so none
// spans the gap in the guest's addresses.
const window = 1 << 20

// A memoryReader fills buf, which stands for the window at base, at least in the given parts.
type memoryReader func(buf []byte, base int64, parts []vmm.Range) error

// savePages writes the changed pages to a new file, and returns their ranges.
func (v *vm) savePages(ctx context.Context, path string) (ranges []vmm.Range, err error) {
	pid, err := launch.PID(v.spec.Dir)
	if err != nil {
		return nil, err
	}
	memory, err := findMapping(pid, v.spec.Memory)
	if err != nil {
		return nil, err
	}
	if ranges, err = memory.written(); err != nil {
		return nil, err
	}
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if err := out.Truncate(v.spec.Memory); err != nil {
		return nil, err
	}
	err = copyRanges(ctx, out, ranges, memory.read)
	if errors.Is(err, errNoAccess) {
		err = v.copyThroughMonitor(ctx, out, ranges)
	}
	return ranges, err
}

func copyRanges(ctx context.Context, out *os.File, ranges []vmm.Range, read memoryReader) error {
	buf := make([]byte, window)
	for _, parts := range byWindow(ranges) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		base := parts[0].Offset / window * window
		if err := read(buf, base, parts); err != nil {
			return err
		}
		for _, r := range parts {
			if _, err := out.WriteAt(buf[r.Offset-base:r.End()-base], r.Offset); err != nil {
				return err
			}
		}
	}
	return nil
}

// byWindow cuts ranges at the windows' edges, and groups the parts.
func byWindow(ranges []vmm.Range) (windows [][]vmm.Range) {
	last := int64(-1)
	for _, r := range ranges {
		for offset := r.Offset; offset < r.End(); offset = (last + 1) * window {
			if offset/window != last {
				windows, last = append(windows, nil), offset/window
			}
			part := vmm.Range{Offset: offset, Length: min(r.End(), (last+1)*window) - offset}
			windows[len(windows)-1] = append(windows[len(windows)-1], part)
		}
	}
	return windows
}

// errNoAccess is usual for an ordinary user: Yama lets only its ancestors read a process.
var errNoAccess = errors.New("this process may not read QEMU's memory")

func (m mapping) read(buf []byte, base int64, parts []vmm.Range) error {
	local, remote, total := make([]unix.Iovec, len(parts)), make([]unix.RemoteIovec, len(parts)), 0
	for i, r := range parts {
		local[i].Base = &buf[r.Offset-base]
		local[i].SetLen(int(r.Length))
		remote[i] = unix.RemoteIovec{Base: uintptr(m.start + r.Offset), Len: int(r.Length)}
		total += int(r.Length)
	}
	switch n, err := unix.ProcessVMReadv(m.pid, local, remote, 0); {
	case errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS):
		return errNoAccess
	case err == nil && n < total:
		return io.ErrUnexpectedEOF
	default:
		return os.NewSyscallError("process_vm_readv", err)
	}
}

// copyThroughMonitor has QEMU write out its own memory, piece by piece.
func (v *vm) copyThroughMonitor(ctx context.Context, out *os.File, ranges []vmm.Range) error {
	// A command costs as much as copying this much. But on FUSE, a page that is
	// read needlessly may be a download.
	bridged := int64(128 << 10)
	if onFUSE(v.spec.Restore.Memory) {
		bridged = 0
	}
	path := filepath.Join(v.spec.Dir, pagesPipe)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	defer os.Remove(path)
	// Opened to write too, it does not end between commands.
	pipe, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer pipe.Close()
	if raw, err := pipe.SyscallConn(); err == nil { // a smaller one is only slower
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, window) })
	}
	return copyRanges(ctx, out, ranges, func(buf []byte, base int64, parts []vmm.Range) error {
		var spans []vmm.Range
		for _, r := range parts {
			if n := len(spans) - 1; n >= 0 && r.Offset-spans[n].End() <= bridged {
				spans[n].Length = r.End() - spans[n].Offset
			} else {
				spans = append(spans, r)
			}
		}
		commands := make([]command, len(spans))
		for i, r := range spans {
			commands[i] = command{"pmemsave", object{"val": guestAddress(r.Offset), "size": r.Length, "filename": pagesPipe}}
		}
		received := make(chan error, 1)
		go func() {
			var err error
			for i := 0; i < len(spans) && err == nil; i++ {
				_, err = io.ReadFull(pipe, buf[spans[i].Offset-base:spans[i].End()-base])
			}
			received <- err
		}()
		if err := v.monitor.run(context.WithoutCancel(ctx), nil, commands...); err != nil {
			return err // closing the pipe ends the reader
		}
		return <-received
	})
}

// guestAddress is where the machine puts an offset in its memory.
func guestAddress(offset int64) int64 {
	const gib = 1 << 30
	if runtime.GOARCH == "arm64" || offset >= 3*gib {
		return gib + offset
	}
	return offset
}

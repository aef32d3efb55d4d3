package qemu

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// onFUSE reports whether path is served on demand, where a needless read may
// be a download.
func onFUSE(path string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(path, &fs) == nil && fs.Type == unix.FUSE_SUPER_MAGIC
}

// noMapping is not 0, which the filter could not tell from a multiple of 4 GiB.
const noMapping = 1

// withHugePagesOnlyFor calls start on a thread whose children can mark a mapping
// MADV_HUGEPAGE only if it has the given size. QEMU marks all of its large ones, and
// has no option against it. Each fault on guest RAM then reads 2 MiB of its file, and
// the firmware and the translated code waste nearly 4 MiB in each clone.
func withHugePagesOnlyFor(size int64, start func() (int, error)) (pid int, err error) {
	err = launch.OnOwnThread(func() error {
		if err := refuseOtherHugePages(size); err != nil {
			return fmt.Errorf("turning huge pages off: %w", err)
		}
		pid, err = start()
		return err
	})
	return pid, err
}

func refuseOtherHugePages(size int64) error {
	const (
		load  = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		equal = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		// Offsets in struct seccomp_data; of the arguments, their low halves.
		number, length, advice = 0, 24, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: number}, {Code: equal, K: unix.SYS_MADVISE, Jf: 5},
		{Code: load, K: advice}, {Code: equal, K: unix.MADV_HUGEPAGE, Jf: 3},
		{Code: load, K: length}, {Code: equal, K: uint32(size), Jt: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EINVAL)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

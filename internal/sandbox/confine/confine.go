// Package confine takes from a supervisor what it never needs, so that a fault
// in the code that reads a guest's packets is worth less. Nothing here needs root.
package confine

import (
	"slices"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/sys/unix"
)

// denied run programs, act on other processes or on the whole machine, or are
// the usual ways into the kernel.
var denied = []string{
	"execve", "execveat", "ptrace", "process_vm_writev", "pidfd_getfd", "kcmp",
	"bpf", "perf_event_open", "userfaultfd", "io_uring_setup", "io_uring_enter", "io_uring_register", "add_key", "request_key", "keyctl",
	"init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot", "swapon", "swapoff", "acct", "quotactl",
	"settimeofday", "clock_settime", "clock_adjtime", "adjtimex", "sethostname", "setdomainname", "syslog", "iopl", "ioperm", "modify_ldt",
	"open_by_handle_at", "fanotify_init", "personality", "pivot_root", "chroot", "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr",
}

// forJails are how a file is lent to a jailed VMM.
var forJails = []string{"unshare", "setns", "mount", "umount2", "open_tree", "move_mount", "mknod", "mknodat"}

// Filter sets no_new_privs and a seccomp filter on every thread of this process, for good.
func Filter(jailed bool) error {
	known, err := arch.GetInfo("")
	if err != nil {
		return err
	}
	// As a list of what is allowed, it also refuses the calls of another ABI.
	var allowed []string
	for _, name := range known.SyscallNumbers {
		if !slices.Contains(denied, name) && (jailed || !slices.Contains(forJails, name)) {
			allowed = append(allowed, name)
		}
	}
	return seccomp.LoadFilter(seccomp.Filter{NoNewPrivs: true, Flag: seccomp.FilterFlagTSync, Policy: seccomp.Policy{
		DefaultAction: seccomp.ActionErrno,
		Syscalls:      []seccomp.SyscallGroup{{Action: seccomp.ActionAllow, Names: allowed}},
	}})
}

// Hide keeps this process's memory out of core dumps, and from other processes of its user.
func Hide() { _ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) } // 0 is always a valid setting

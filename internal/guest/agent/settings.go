package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/account"
)

// tuneKernel changes the defaults that Docker and distributions change. Several
// follow the size of memory, and so are tiny in a small guest.
func tuneKernel() error {
	// Not every kernel has every setting.
	for name, value := range map[string]string{
		"net/ipv4/ip_unprivileged_port_start": "0",
		"net/ipv4/ping_group_range":           "0 2147483647",
		"net/ipv4/ip_forward":                 "1",
		"fs/protected_hardlinks":              "1",
		"fs/protected_symlinks":               "1",
		"fs/protected_fifos":                  "1",
	} {
		_ = os.WriteFile("/proc/sys/"+name, []byte(value), 0)
	}
	for name, least := range map[string]uint64{
		"fs/inotify/max_user_watches":   1 << 19,
		"fs/inotify/max_user_instances": 1 << 10,
		"fs/epoll/max_user_watches":     1 << 20,
		"fs/file-max":                   1<<63 - 1,
		"fs/aio-max-nr":                 1 << 20,
		"vm/max_map_count":              1 << 20,
		"kernel/pid_max":                1 << 22,
		"kernel/threads-max":            1 << 16,
		"net/core/somaxconn":            1 << 12,
		"user/max_user_namespaces":      1 << 14,
	} {
		text, _ := os.ReadFile("/proc/sys/" + name)
		if now, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil && now < least {
			_ = os.WriteFile("/proc/sys/"+name, strconv.AppendUint(nil, least, 10), 0)
		}
	}
	// Children inherit the soft limits; browsers need more files than the kernel's 1024.
	err := errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
	)
	if err != nil {
		return fmt.Errorf("raising the limits on files and processes: %w", err)
	}
	return nil
}

// openDevices gives devices the modes and groups that udev would. The kernel
// makes most of them for root alone. A device or a group may be missing.
func openDevices() {
	for _, rule := range []struct {
		patterns, group string
		mode            os.FileMode
	}{
		{"fuse net/tun vsock", "", 0o666},
		{"autofs kmsg", "", 0o644},
		{"tty ptmx", "tty", 0o666},
		{"tty[0-9]*", "tty", 0o620},
		{"vd* loop*", "disk", 0o660},
		{"mem port", "kmem", 0o640},
	} {
		owner, err := account.Find("0:" + rule.group)
		if err != nil && rule.mode&0o007 == 0 {
			continue
		}
		for pattern := range strings.FieldsSeq(rule.patterns) {
			nodes, _ := filepath.Glob("/dev/" + pattern) // the patterns are valid
			for _, node := range nodes {
				_, _ = os.Chown(node, 0, int(owner.GID)), os.Chmod(node, rule.mode)
			}
		}
	}
}

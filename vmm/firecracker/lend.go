package firecracker

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// lend lets the jailed process vmm open files while use runs.
//
// Each is bind-mounted in the jail's own mount namespace, so it may be on any
// filesystem, the host's mount table never changes, and the mounts end with the
// process. A writable file is the VM's alone, and belongs to its user until it
// has been opened. The others are shared, and keep their owner.
func lend(vmm unix.Ucred, files []file, use func() error) (err error) {
	trees := make([]int, len(files))
	for i, f := range files {
		var stat unix.Stat_t
		if err := unix.Stat(f.path, &stat); err != nil {
			return &os.PathError{Op: "stat", Path: f.path, Err: err}
		}
		if f.writable {
			if err := os.Chown(f.path, int(vmm.Uid), -1); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, os.Chown(f.path, int(stat.Uid), -1)) }()
		} else if err := letJailsRead(f.path, stat.Mode); err != nil {
			return err
		}
		if trees[i], err = unix.OpenTree(unix.AT_FDCWD, f.path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
			return &os.PathError{Op: "open_tree", Path: f.path, Err: err}
		}
		defer unix.Close(trees[i])
	}
	err = launch.OnOwnThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		// From here this thread's root is the jail's, so no link leads out of it.
		if err := enter(int(vmm.Pid), "mnt"); err != nil {
			return err
		}
		for i, f := range files {
			if err := mountFile(trees[i], "/"+f.name, f.writable); err != nil {
				return fmt.Errorf("mounting %s in the jail: %w", f.path, err)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return use()
}

func mountFile(tree int, target string, writable bool) error {
	// Attach finds a placeholder mounted there, and covers it.
	if err := unix.Mknod(target, unix.S_IFREG, 0); err != nil && err != unix.EEXIST {
		return err
	}
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return err
	}
	// A clone of a shared mount is its peer, and would pass that cover on to the host.
	if err := unix.Mount("", target, "", unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	flags := uintptr(unix.MS_REMOUNT | unix.MS_BIND | unix.MS_NOSUID | unix.MS_NOEXEC)
	if !writable {
		flags |= unix.MS_RDONLY
	}
	return unix.Mount("", target, "", flags, "")
}

// letJailsRead gives jailGroup, and nobody else, read access to a file that is
// not readable by all.
func letJailsRead(path string, mode uint32) error {
	const (
		attribute                              = "system.posix_acl_access"
		version, read, noID                    = 2, 4, 1<<32 - 1
		owner, ownGroup, group, mask, everyone = 0x01, 0x04, 0x08, 0x10, 0x20
	)
	if mode&unix.S_IROTH != 0 {
		return nil
	}
	if _, err := unix.Getxattr(path, attribute, nil); err == nil {
		return nil // granted before, or an administrator's own list
	}
	acl := binary.LittleEndian.AppendUint32(nil, version)
	for _, entry := range [][3]uint32{
		{owner, mode >> 6 & 7, noID}, {ownGroup, mode >> 3 & 7, noID}, {group, read, jailGroup},
		{mask, mode>>3&7 | read, noID}, {everyone, mode & 7, noID},
	} {
		acl = binary.LittleEndian.AppendUint32(acl, entry[0]|entry[1]<<16)
		acl = binary.LittleEndian.AppendUint32(acl, entry[2])
	}
	if err := unix.Setxattr(path, attribute, acl, 0); err != nil {
		return fmt.Errorf("the jailed VMM cannot read %s, and its filesystem takes no ACL (%w): chmod o+r it", path, err)
	}
	return nil
}

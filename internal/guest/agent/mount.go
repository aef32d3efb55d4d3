package agent

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// mountAt mounts on a directory, which it makes if it is missing.
func mountAt(source, dir, kind string, flags uintptr, options string) error {
	err := unix.Mount(source, dir, kind, flags, options)
	if errors.Is(err, unix.ENOENT) && os.MkdirAll(dir, 0o755) == nil {
		err = unix.Mount(source, dir, kind, flags, options)
	}
	if errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("the guest kernel has no %s filesystem: use a kernel that has it built in or as a module", kind)
	}
	if err != nil {
		return fmt.Errorf("mounting %s on %s: %w", source, dir, err)
	}
	return nil
}

// bind shows source at target. A target that is a symlink, even a dangling one,
// is covered and not followed.
func bind(source, target string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer unix.Close(tree)
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("mounting on %s: %w", target, err)
	}
	return nil
}

// overlay is a writable layer, kept in dir, over read-only ones.
type overlay struct {
	lower []string // topmost first
	dir   string
}

func (o overlay) upper() string { return o.dir + "/upper" }

// mount with plain set keeps whole files and directories in the upper layer,
// so that it can be exported; renaming a lower directory is then a copy.
func (o overlay) mount(target string, plain bool) error {
	// The merged root takes its owner and mode from the upper layer.
	var top unix.Stat_t
	err := errors.Join(unix.Stat(o.lower[0], &top), os.MkdirAll(o.upper(), 0o755), os.MkdirAll(o.dir+"/work", 0o700))
	if err = errors.Join(err, own(o.upper(), top.Uid, top.Gid, top.Mode&0o7777)); err != nil {
		return err
	}
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s/work,metacopy=off,index=off,redirect_dir=",
		strings.Join(o.lower, ":"), o.upper(), o.dir)
	if plain {
		return mountAt("overlay", target, "overlay", unix.MS_NOATIME, options+"off")
	}
	return mountAt("overlay", target, "overlay", unix.MS_NOATIME, options+"on")
}

// own sets a file's owner, and its mode unless that is zero.
func own(path string, uid, gid, mode uint32) error {
	err := os.Chown(path, int(uid), int(gid))
	if err == nil && mode != 0 {
		err = os.NewSyscallError("chmod "+path, unix.Chmod(path, mode))
	}
	return err
}

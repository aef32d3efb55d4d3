package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/files"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// mountVolumes puts a directory of the scratch disk on each path, filled with
// the image's files. Unlike the overlay, that can hold another overlay's layers.
func (ms *mounts) mountVolumes(paths []string) error {
	ms.volumes = map[string]string{}
	for i, path := range paths {
		if err := ms.mountVolume(path, filepath.Join(ms.root.dir, "volume"+strconv.Itoa(i))); err != nil {
			return fmt.Errorf("making the volume %s: %w", path, err)
		}
	}
	return nil
}

func (ms *mounts) mountVolume(path, source string) error {
	// Images for init systems declare /sys/fs/cgroup, which is mounted anyway.
	skipped := func(path string) bool {
		return path == "/" || slices.ContainsFunc([]string{"/proc/", "/sys/", "/dev/"}, func(dir string) bool { return strings.HasPrefix(path+"/", dir) })
	}
	if skipped(path) {
		return nil
	}
	if err := os.MkdirAll(path, 0o755); errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EEXIST) {
		return wire.Invalidf("in the image it is not a directory")
	} else if err != nil {
		return err
	}
	path, err := filepath.EvalSymlinks(path)
	if err != nil || skipped(path) || ms.inVolume(path) {
		return err
	}
	if _, err = os.Stat(source); err != nil { // a disk that is booted again has it
		err = files.CopyTree(path, source)
	}
	if errors.Is(err, unix.ENOSPC) {
		return fmt.Errorf("its files do not fit: raise the recipe's disk: %w", err)
	} else if err != nil {
		return err
	}
	ms.volumes[path] = source
	return mountAt(source, path, "", unix.MS_BIND, "")
}

func (ms *mounts) inVolume(path string) bool {
	for volume := range ms.volumes {
		if strings.HasPrefix(path+"/", volume+"/") {
			return true
		}
	}
	return false
}

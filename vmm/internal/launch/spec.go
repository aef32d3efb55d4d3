package launch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/vmm"
)

// Limits that both VMMs can meet.
const (
	maxCPUs   = 32
	maxDrives = 7
	maxName   = 64
)

// Resolve checks spec and returns it with absolute paths, all of which exist.
func Resolve(spec vmm.Spec) (vmm.Spec, error) {
	if err := validate(spec); err != nil {
		return spec, err
	}
	paths := []*string{&spec.Dir}
	spec.Drives = slices.Clone(spec.Drives)
	for i, drive := range spec.Drives {
		if drive.Path != "" {
			paths = append(paths, &spec.Drives[i].Path)
		}
	}
	if spec.Boot != nil {
		spec.Boot = new(*spec.Boot)
		paths = append(paths, &spec.Boot.Kernel, &spec.Boot.Initrd)
	} else {
		spec.Restore = new(*spec.Restore)
		paths = append(paths, &spec.Restore.State, &spec.Restore.Memory)
	}
	for _, path := range paths {
		info, err := os.Stat(*path)
		if err != nil {
			return spec, err
		}
		// A VMM would pad a short file with zeros, or fault on it much later.
		if spec.Restore != nil && path == &spec.Restore.Memory && info.Size() != spec.Memory {
			return spec, fmt.Errorf("%s holds %d bytes, but the guest has %d of memory", *path, info.Size(), spec.Memory)
		}
		if *path, err = filepath.Abs(*path); err != nil {
			return spec, err
		}
	}
	return spec, nil
}

func validate(spec vmm.Spec) error {
	switch {
	case (spec.Boot == nil) == (spec.Restore == nil):
		return errors.New("a VM needs either a kernel or a snapshot")
	case !IsName(spec.ID):
		return fmt.Errorf("VM id %q is not 1 to %d letters and digits", spec.ID, maxName)
	case spec.CPUs < 1 || spec.CPUs > maxCPUs:
		return fmt.Errorf("a VM has 1 to %d CPUs, not %d", maxCPUs, spec.CPUs)
	case spec.Memory <= 0 || spec.Memory%(1<<20) != 0:
		return fmt.Errorf("memory of %d bytes is not a whole number of MiB", spec.Memory)
	case len(spec.Drives) > maxDrives:
		return fmt.Errorf("a VM has at most %d drives, not %d", maxDrives, len(spec.Drives))
	}
	for i, drive := range spec.Drives {
		if !IsName(drive.ID) {
			return fmt.Errorf("drive id %q is not 1 to %d letters and digits", drive.ID, maxName)
		}
		if slices.ContainsFunc(spec.Drives[:i], func(d vmm.Drive) bool { return d.ID == drive.ID }) {
			return fmt.Errorf("two drives have the id %q", drive.ID)
		}
	}
	return nil
}

// IsName reports whether s is safe in a file name, a URL and a VMM's options.
func IsName(s string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	return s != "" && len(s) <= maxName && strings.Trim(s, allowed) == ""
}

// Placeholder finds the drive id, which must have no file yet.
func Placeholder(drives []vmm.Drive, id string) (int, error) {
	i := slices.IndexFunc(drives, func(d vmm.Drive) bool { return d.ID == id })
	if i < 0 {
		return 0, fmt.Errorf("the VM has no drive %q", id)
	}
	if drives[i].Path != "" {
		return 0, fmt.Errorf("drive %q already holds %s", id, drives[i].Path)
	}
	return i, nil
}

// CheckSnapshot says whether the VM of spec may be saved to paths.
func CheckSnapshot(spec vmm.Spec, paths ...string) error {
	if spec.Boot == nil {
		return errors.New("a restored VM cannot be snapshotted: capture its changes instead")
	}
	return CheckNew(paths...)
}

// CheckCapture says whether the VM of spec may be frozen.
func CheckCapture(spec vmm.Spec) error {
	if spec.Restore == nil || !spec.Restore.TrackChanges {
		return errors.New("only a VM that was restored with TrackChanges can be captured")
	}
	return nil
}

// CheckNew refuses paths that exist: a VMM would write into the file, which may be shared.
func CheckNew(paths ...string) error {
	for _, path := range paths {
		if _, err := os.Lstat(path); err == nil {
			return &os.PathError{Op: "snapshot", Path: path, Err: os.ErrExist}
		}
	}
	return nil
}

package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/files"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// mounts remembers what the host had mounted, so that it can be undone.
type mounts struct {
	root overlay
	// volumes holds the directory behind each volume's path. They stay mounted.
	volumes map[string]string

	mu       sync.Mutex
	staged   int               // names the private paths
	drives   map[string]string // where each device's root is
	overlays map[string]overlay
	sockets  map[string]int // the listener behind each target
	active   []string       // mount points, oldest first
	made     []string       // paths made to mount on, parents first
}

func (a *agent) prepare(_ *call, p wire.Prepare) (wire.Record, error) {
	for _, m := range p.Mounts {
		if err := a.mounts.add(m); err != nil {
			return nil, err
		}
	}
	for _, f := range p.Files {
		if err := replaceFile(f); err != nil {
			return nil, err
		}
	}
	for _, path := range p.Remove {
		if err := os.RemoveAll(path); err != nil {
			return nil, err
		}
	}
	if p.Sync {
		unix.Sync()
	}
	return nil, nil
}

func replaceFile(f wire.File) error {
	dir, name := filepath.Split(f.Path)
	next := filepath.Join(dir, "."+name+".new")
	_ = unix.Unlink(next) // O_EXCL below reports whatever is still in the way
	const flags = unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
	fd, err := unix.Open(next, flags, 0o600)
	if errors.Is(err, unix.ENOENT) && os.MkdirAll(dir, 0o755) == nil {
		fd, err = unix.Open(next, flags, 0o600)
	}
	if err == nil {
		file := os.NewFile(uintptr(fd), f.Path)
		_, err = file.Write(f.Data)
		err = errors.Join(err, unix.Fchown(fd, int(f.UID), int(f.GID)), unix.Fchmod(fd, f.Mode), file.Close())
	}
	if err == nil {
		err = unix.Rename(next, f.Path)
	}
	if err != nil {
		_ = unix.Unlink(next)
		return fmt.Errorf("writing %s: %w", f.Path, err)
	}
	return nil
}

func (ms *mounts) add(m wire.Mount) error {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	switch {
	case m.Device != "":
		return ms.addDrive(m)
	case m.Socket:
		return ms.addSocket(m)
	case m.File:
		source := ms.stage()
		if err := errors.Join(os.WriteFile(source, m.Data, 0o400), own(source, m.UID, m.GID, m.Mode)); err != nil {
			return err
		}
		return ms.bind(source, m.Target, m.ReadOnly)
	}
	options := fmt.Sprintf("uid=%d,gid=%d", m.UID, m.GID)
	if m.Mode != 0 {
		options += fmt.Sprintf(",mode=%o", m.Mode)
	}
	if m.Size > 0 {
		options += fmt.Sprintf(",size=%d", m.Size)
	}
	var flags uintptr
	if m.ReadOnly {
		flags = unix.MS_RDONLY
	}
	return ms.mountOn(m.Target, true, func(dir string) error { return mountAt("tmpfs", dir, "tmpfs", flags, options) })
}

func (ms *mounts) addDrive(m wire.Mount) error {
	source := filepath.Join("/", m.Source)
	if source == "/" && !m.Overlay && ms.drives[m.Device] == "" {
		// The common case needs no second mount.
		err := ms.mountOn(m.Target, true, func(dir string) error { return ms.mountDrive(m, dir) })
		if err != nil || m.ReadOnly {
			return err
		}
		return ownIfChanged(m.Target, m)
	}
	if ms.drives[m.Device] == "" {
		dir := ms.stage()
		if err := ms.mountDrive(m, dir); err != nil {
			return err
		}
		ms.active = append(ms.active, dir)
	}
	source = filepath.Join(ms.drives[m.Device], source)
	info, err := os.Stat(source)
	if errors.Is(err, fs.ErrNotExist) && m.Seed != "" {
		if err := seed(source, m); err != nil {
			return err
		}
		info, err = os.Stat(source)
	}
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(source, 0o755) == nil {
		if err := own(source, m.UID, m.GID, m.Mode); err != nil {
			return err
		}
		info, err = os.Stat(source)
	}
	switch {
	case err != nil:
		return fmt.Errorf("mounting %s on %s: %w", m.Source, m.Target, errors.Unwrap(err))
	case m.Overlay && info.IsDir():
		return ms.addOverlay(source, m.Target)
	case m.Overlay:
		return ms.addFileOverlay(source, m.Target)
	}
	return ms.bind(source, m.Target, m.ReadOnly)
}

// seed makes source at once, so that a guest that is killed leaves no half of it.
func seed(source string, m wire.Mount) error {
	from, err := filepath.EvalSymlinks(m.Seed)
	partial := source + ".new"
	if err = cmp.Or(err, os.RemoveAll(partial)); err == nil {
		err = files.CopyTree(from, partial)
	}
	if err == nil && m.UID|m.GID|m.Mode != 0 {
		err = own(partial, m.UID, m.GID, m.Mode)
	}
	if err != nil {
		return err
	}
	return os.Rename(partial, source)
}

// ownIfChanged spares a lasting volume a journal commit at every start.
func ownIfChanged(dir string, m wire.Mount) error {
	var st unix.Stat_t
	if unix.Stat(dir, &st) == nil && st.Uid == m.UID && st.Gid == m.GID && (m.Mode == 0 || st.Mode&0o7777 == m.Mode) {
		return nil
	}
	return own(dir, m.UID, m.GID, m.Mode)
}

// mountDrive mounts a drive read-only exactly when the host made it so.
func (ms *mounts) mountDrive(m wire.Mount, dir string) error {
	const flags, options = unix.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps"
	var err error = unix.EROFS
	if wholeDrive := dir == m.Target; !m.Overlay && (!m.ReadOnly || !wholeDrive) {
		err = mountAt(m.Device, dir, "ext4", flags, options)
	}
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.EACCES) {
		err = mountAt(m.Device, dir, "ext4", flags|unix.MS_RDONLY, options)
	}
	if err == nil {
		if ms.drives == nil {
			ms.drives = map[string]string{}
		}
		ms.drives[m.Device] = dir
	}
	return err
}

func (ms *mounts) addOverlay(lower, target string) error {
	// Mount options cannot carry every name, so the layer gets a plain one.
	alias := ms.stage()
	if err := mountAt(lower, alias, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	ms.active = append(ms.active, alias)
	layers := overlay{lower: []string{alias}, dir: filepath.Join(ms.root.dir, filepath.Base(alias))}
	if ms.overlays == nil {
		ms.overlays = map[string]overlay{}
	}
	ms.overlays[target] = layers
	return ms.mountOn(target, true, func(dir string) error { return layers.mount(dir, true) })
}

func (ms *mounts) addFileOverlay(lower, target string) error {
	dir := ms.stage()
	if err := ms.addOverlay(filepath.Dir(lower), dir); err != nil {
		return err
	}
	return ms.bind(filepath.Join(dir, filepath.Base(lower)), target, false)
}

func (ms *mounts) bind(source, target string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	return ms.mountOn(target, info.IsDir(), func(path string) error {
		err := mountAt(source, path, "", unix.MS_BIND, "")
		if err == nil && readOnly {
			err = mountAt(source, path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
		}
		return err
	})
}

// mountOn makes target if it is missing, calls mount on it, and remembers both.
func (ms *mounts) mountOn(target string, dir bool, mount func(target string) error) error {
	if err := ms.make(target, dir); err != nil {
		return err
	}
	if err := mount(target); err != nil {
		return err
	}
	ms.active = append(ms.active, target)
	return nil
}

func (ms *mounts) make(path string, dir bool) error {
	_, err := os.Stat(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := ms.make(filepath.Dir(path), true); err != nil {
		return err
	}
	if dir {
		err = os.Mkdir(path, 0o755)
	} else {
		err = os.WriteFile(path, nil, 0o644)
	}
	ms.made = append(ms.made, path)
	return err
}

func (ms *mounts) stage() string {
	ms.staged++
	return private + "/" + strconv.Itoa(ms.staged)
}

// undo unmounts what add mounted, which leaves the drives clean, and removes the
// mount points that it made unless something else was put in them.
func (ms *mounts) undo() (err error) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	for _, path := range slices.Backward(ms.active) {
		// EINVAL and ENOENT: root in the guest has unmounted it already.
		if e := unix.Unmount(path, unix.MNT_DETACH); e != nil && !errors.Is(e, unix.EINVAL) && !errors.Is(e, unix.ENOENT) {
			err = errors.Join(err, fmt.Errorf("unmounting %s: %w", path, e))
		}
	}
	for _, path := range slices.Backward(ms.made) {
		_ = os.Remove(path)
	}
	ms.active, ms.made, ms.drives, ms.overlays = nil, nil, nil, nil
	return err
}

func (ms *mounts) overlayAt(target string) (overlay, bool) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	layers, ok := ms.overlays[target]
	return layers, ok
}

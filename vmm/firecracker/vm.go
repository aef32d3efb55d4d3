package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// placeholderSize is what a guest is told of an empty drive at boot, and still
// believes after a restore with a real file there. It mounts only what fits.
const placeholderSize = 1 << 40

type vm struct {
	version release.Version
	jailed  bool
	dir     string // Firecracker's working directory
	api     *api
	// tracksPages is set if KVM logs the pages that the guest writes.
	tracksPages bool

	mu   sync.Mutex // guards the API's exchanges and spec.Drives
	spec vmm.Spec
	// wasReset is set once a frozen guest has been told that its vsock is cut.
	wasReset bool

	history history
}

// file is a host file that Firecracker opens by name.
type file struct {
	name, path string
	writable   bool
}

func (d *driver) Connect(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	spec, err := launch.Resolve(spec)
	if err != nil {
		return nil, err
	}
	v := &vm{jailed: d.info.Jailer != "", dir: filepath.Join(spec.Dir, workDir), spec: spec}
	v.version, _ = release.Parse(d.info.Version)
	if v.api, err = dialAPI(ctx, spec.Dir); err != nil {
		return nil, fmt.Errorf("waiting for Firecracker's API: %w", err)
	}
	step, start := "booting", v.boot
	if spec.Restore != nil {
		step, start = "loading the snapshot", v.restore
	}
	drives, err := v.drives()
	if err == nil {
		err = start(ctx, drives)
	}
	if err != nil {
		v.Close()
		return nil, fmt.Errorf("%s: %w", step, err)
	}
	return v, nil
}

// drives returns the file of each drive, making placeholders as needed.
func (v *vm) drives() (files []file, err error) {
	for _, drive := range v.spec.Drives {
		if drive.Path == "" {
			drive.Path = filepath.Join(v.spec.Dir, "placeholder-"+drive.ID)
			if err = os.WriteFile(drive.Path, nil, 0o644); err == nil && v.spec.Boot != nil {
				err = os.Truncate(drive.Path, placeholderSize)
			}
			if err != nil {
				return nil, err
			}
		}
		files = append(files, file{driveFile(drive.ID), drive.Path, !drive.ReadOnly})
	}
	return files, nil
}

func (v *vm) boot(ctx context.Context, drives []file) error {
	boot := v.spec.Boot
	v.tracksPages = !boot.NeverSaved && hasSwap()
	machine := object{"vcpu_count": v.spec.CPUs, "mem_size_mib": v.spec.Memory >> 20, "track_dirty_pages": v.tracksPages}
	requests := []request{{http.MethodPut, "/machine-config", machine}}
	if template := strings.TrimSpace(boot.CPUTemplate); strings.HasPrefix(template, "{") {
		requests = append(requests, request{http.MethodPut, "/cpu-config", json.RawMessage(template)})
	} else if template != "" {
		machine["cpu_template"] = strings.ToUpper(template)
	}
	for _, drive := range v.spec.Drives {
		cache := "Unsafe"
		if drive.Durable {
			cache = "Writeback"
		}
		requests = append(requests, request{http.MethodPut, "/drives/" + drive.ID, object{
			"drive_id": drive.ID, "path_on_host": driveFile(drive.ID),
			"is_root_device": false, "is_read_only": drive.ReadOnly, "cache_type": cache,
		}})
	}
	requests = append(requests,
		request{http.MethodPut, "/vsock", object{"guest_cid": 3, "uds_path": vsockSocket}},
		request{http.MethodPut, "/boot-source", object{
			"kernel_image_path": kernelFile, "initrd_path": initrdFile,
			"boot_args": strings.Join(slices.Concat(kernelArguments(), boot.Args), " "),
		}},
		request{http.MethodPut, "/actions", object{"action_type": "InstanceStart"}})
	return v.callWith(ctx, append(drives, file{name: kernelFile, path: boot.Kernel}, file{name: initrdFile, path: boot.Initrd}), requests...)
}

func kernelArguments() []string {
	args := []string{"quiet", "console=ttyS0", "reboot=k", "panic=-1", "cryptomgr.notests", "swiotlb=noforce"}
	if runtime.GOARCH == "amd64" {
		args = append(args, "8250.nr_uarts=1", "i8042.noaux", "i8042.nokbd")
	}
	return args
}

func (v *vm) restore(ctx context.Context, drives []file) error {
	files := append(drives, file{name: memoryFile, path: v.spec.Restore.Memory}, file{name: stateFile, path: v.spec.Restore.State})
	return v.callWith(ctx, files, request{http.MethodPut, "/snapshot/load", object{
		"snapshot_path":     stateFile,
		"mem_backend":       object{"backend_type": "File", "backend_path": memoryFile},
		"resume_vm":         true,
		"track_dirty_pages": v.spec.Restore.TrackChanges,
	}})
}

// callWith makes requests during which Firecracker opens files.
func (v *vm) callWith(ctx context.Context, files []file, requests ...request) error {
	call := func() error { return v.api.call(ctx, requests...) }
	if v.jailed {
		return lend(v.api.peer, files, call)
	}
	for _, f := range files {
		link := filepath.Join(v.dir, f.name)
		_ = os.Remove(link) // a placeholder's, if any
		if err := os.Symlink(f.path, link); err != nil {
			return err
		}
	}
	return call()
}

func (v *vm) Attach(ctx context.Context, driveID, path string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	i, err := launch.Placeholder(v.spec.Drives, driveID)
	if err != nil {
		return err
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	name := driveFile(driveID)
	err = v.callWith(ctx, []file{{name, path, !v.spec.Drives[i].ReadOnly}},
		request{http.MethodPatch, "/drives/" + driveID, object{"drive_id": driveID, "path_on_host": name}})
	if err != nil {
		return fmt.Errorf("attaching the %s drive: %w", driveID, err)
	}
	v.spec.Drives[i].Path = path
	return nil
}

func (v *vm) Snapshot(ctx context.Context, memory, state string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := launch.CheckSnapshot(v.spec, memory, state); err != nil {
		return err
	}
	// The first Diff of a booted VM is whole, and sparse where Full is not.
	kind := "Diff"
	if !v.tracksPages && hasSwap() {
		kind = "Full"
	}
	if err := v.api.call(ctx, setState("Paused"), createSnapshot(kind, memoryFile, stateFile)); err != nil {
		return fmt.Errorf("saving the guest: %w", withErrno(err))
	}
	return errors.Join(v.collect(memoryFile, memory), v.collect(stateFile, state))
}

// hasSwap reports whether the host may page a guest out. If not, a Diff can take
// the resident pages, and the guest is spared the cost of logging its writes.
var hasSwap = func() bool {
	var info unix.Sysinfo_t
	return unix.Sysinfo(&info) != nil || info.Totalswap > 0
}

// collect moves a file that Firecracker wrote out of its reach.
func (v *vm) collect(name, path string) error {
	if err := os.Rename(filepath.Join(v.dir, name), path); err != nil {
		return err
	}
	// A link would have us publish a file of the host as the guest's memory.
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		return errors.Join(fmt.Errorf("the %s that Firecracker wrote is not a plain file", name), os.Remove(path))
	}
	if v.jailed {
		return os.Lchown(path, os.Geteuid(), os.Getegid())
	}
	return nil
}

func (v *vm) Close() error {
	err := v.api.conn.Close()
	v.history.close()
	return err
}

package platform

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// probeTimeout bounds a VMM's answer about its own version.
const probeTimeout = 30 * time.Second

// findVMMs fills in what the host can run.
func (p *Profile) findVMMs(probes string, openKVM func() error) {
	p.Unusable = map[string]string{}
	// The CPU test comes first. Some machines without these flags have a
	// /dev/kvm that needs a special guest kernel, and crash under another.
	if !p.Virtualizes() {
		p.NoKVM = "the CPU shows neither vmx nor svm"
	} else if err := openKVM(); err != nil {
		p.NoKVM = err.Error()
	}
	p.findFirecracker(probes)
	p.findQEMU(probes)
}

// Virtualizes reports whether the CPU has hardware virtualization.
func (p Profile) Virtualizes() bool {
	return p.Arch == "arm64" || slices.Contains(p.CPU.Flags, "vmx") || slices.Contains(p.CPU.Flags, "svm")
}

func openKVM() error {
	f, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("there is no /dev/kvm: load the kvm module, or pass the device to this container")
	case errors.Is(err, fs.ErrPermission):
		return errors.New("this user may not open /dev/kvm: join the kvm group and log in again")
	case err != nil:
		return err
	}
	return f.Close()
}

func (p *Profile) findQEMU(probes string) {
	path, err := exec.LookPath(qemu.Program())
	if err != nil {
		pkg := map[string]string{"amd64": "qemu-system-x86", "arm64": "qemu-system-arm"}[p.Arch]
		p.Unusable[qemu.Name] = fmt.Sprintf("%s is not on PATH: install it (apt-get install %s)", qemu.Program(), pkg)
		return
	}
	info, err := probe(probes, path, qemu.Probe)
	if err != nil {
		p.Unusable[qemu.Name] = err.Error()
		return
	}
	info.Emulated = p.NoKVM != ""
	p.VMMs = append(p.VMMs, info)
}

// probe returns what ask says of the program at path, and remembers it in dir
// for as long as that file is unchanged.
func probe(dir, path string, ask func(context.Context, string) (vmm.Info, error)) (vmm.Info, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return vmm.Info{}, err
	}
	var stat syscall.Stat_t
	if err := syscall.Stat(path, &stat); err != nil {
		return vmm.Info{}, fmt.Errorf("%s: %w", path, err)
	}
	key := fnv.New64a()
	fmt.Fprint(key, path, stat.Ino, stat.Size, stat.Ctim)
	memo := filepath.Join(dir, fmt.Sprintf("%016x.json", key.Sum64()))

	var info vmm.Info
	if atomicfile.ReadJSON(memo, &info) == nil && info.Path == path {
		return info, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	if info, err = ask(ctx, path); err != nil {
		return info, err
	}
	// The memo only saves time, and half of one does not parse.
	if text, err := json.Marshal(info); err == nil && os.MkdirAll(dir, 0o755) == nil {
		_ = os.WriteFile(memo, text, 0o644)
	}
	return info, nil
}

package qemu

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/cpuinfo"
	"github.com/sbxkit/sbxkit/vmm"
)

// The machine below is frozen into every snapshot: a change to its devices
// makes existing templates fail to load.

// placeholderSize exceeds any real drive. QEMU does not tell a guest that the
// file behind a drive has changed, and a guest mounts only what fits.
const placeholderSize = 1 << 44

// x86Transports is the number of virtio-mmio buses on a microvm with one IOAPIC.
const x86Transports = 8

// object is a JSON object. Paths reach QEMU as JSON, where a comma is only a comma.
type object map[string]any

func (o object) String() string {
	text, _ := json.Marshal(map[string]any(o))
	return string(text)
}

func (d *driver) arguments(spec vmm.Spec) []string {
	args := append(d.machine(),
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-smp", strconv.Itoa(spec.CPUs),
		"-m", fmt.Sprintf("%dM", spec.Memory>>20),
		"-object", d.memory(spec).String(),
		"-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
		"-chardev", fmt.Sprintf("socket,id=monitor,fd=%d,server=on,wait=off", monitorFD),
		"-mon", "chardev=monitor,mode=control",
		"-chardev", fmt.Sprintf("socket,id=agent,fd=%d,server=on,wait=off", agentFD),
		"-device", "virtio-serial-device,max_ports=2,bus="+bus(0),
		"-device", "virtserialport,chardev=agent,name="+vmm.AgentSerial,
	)
	for i, drive := range spec.Drives {
		args = append(args,
			"-blockdev", driveNode(i, drive, backing(drive)).String(),
			// By default a full host disk would pause the guest for ever.
			"-device", fmt.Sprintf("virtio-blk-device,drive=drive%d,bus=%s,werror=report,rerror=report", i, bus(i+1)))
	}
	if spec.Restore != nil {
		return append(args, "-incoming", "defer")
	}
	// -S holds the guest until the agent's channel is connected.
	return append(args, "-S", "-kernel", spec.Boot.Kernel, "-initrd", spec.Boot.Initrd,
		"-append", strings.Join(append(d.kernelArguments(), spec.Boot.Args...), " "))
}

func (d *driver) machine() []string {
	machine := "microvm,acpi=on,rtc=on,pit=on,pic=on,ioapic2=off,pcie=off,usb=off,auto-kernel-cmdline=off"
	// The emulator is slow at five-level paging, and at the bytewise string
	// instructions that ERMS and FSRM invite.
	emulatedCPU := "max,la57=off,erms=off,fsrm=off,svm=off"
	if runtime.GOARCH == "arm64" {
		machine, emulatedCPU = "virt,gic-version=max", "cortex-a72"
	}
	args := []string{"-machine", machine + ",memory-backend=ram,dump-guest-core=off,mem-merge=off"}
	if d.info.Emulated {
		return append(args, "-accel", "tcg,tb-size=256", "-cpu", emulatedCPU)
	}
	return append(args, "-accel", "kvm", "-cpu", "host")
}

// bus names the transport that the guest finds in the given place.
func bus(place int) string {
	if runtime.GOARCH != "arm64" {
		place = x86Transports - 1 - place // ACPI lists them backwards
	}
	return "virtio-mmio-bus." + strconv.Itoa(place)
}

// memory maps a booted guest's RAM shared, so that the file is its snapshot,
// and a restored one's privately, so that clones share it.
func (d *driver) memory(spec vmm.Spec) object {
	ram := object{"qom-type": "memory-backend-file", "id": "ram", "size": spec.Memory, "share": spec.Boot != nil}
	if spec.Boot != nil {
		ram["mem-path"] = filepath.Join(spec.Dir, memoryFile)
		return ram
	}
	ram["mem-path"] = spec.Restore.Memory
	if !d.version.Before(8, 2, 0) { // older ones open the file read-write, but never write
		ram["readonly"], ram["rom"] = true, "off"
	}
	return ram
}

// driveNode is the node that a device holds on to while Attach replaces its file.
func driveNode(i int, drive vmm.Drive, file any) object {
	return object{
		"driver": "raw", "node-name": "drive" + strconv.Itoa(i), "file": file,
		"read-only": drive.ReadOnly, "cache": object{"no-flush": !drive.Durable},
	}
}

func backing(drive vmm.Drive) object {
	if drive.Path == "" {
		return object{"driver": "null-co", "size": placeholderSize, "read-zeroes": true, "read-only": drive.ReadOnly}
	}
	return object{
		"driver": "file", "filename": drive.Path, "locking": "off",
		// Or each restore would drop the file from the page cache, as after a move between hosts.
		"drop-cache": false,
		"read-only":  drive.ReadOnly, "cache": object{"no-flush": !drive.Durable},
	}
}

func (d *driver) kernelArguments() []string {
	args := []string{"quiet", "panic=-1", "cryptomgr.notests"}
	if runtime.GOARCH == "arm64" {
		return append(args, "console=ttyAMA0")
	}
	args = append(args, "console=ttyS0", "8250.nr_uarts=1", "reboot=t", "i8042.noaux", "i8042.nokbd")
	if !d.info.Emulated {
		return args
	}
	// An emulated guest reads the host's TSC, and on a busy host it fails to
	// calibrate it against the emulated timers.
	args = append(args, "mitigations=off", "tsc=reliable", "no_timer_check")
	// Before QEMU 8, cmpxchg16b leaves garbage in the flags, and an interrupt just
	// after it now and then panics the kernel. Programs still see the feature.
	args = append(args, "clearcpuid=141")
	if cpu, err := cpuinfo.Host(); err == nil && cpu.TSCKHz() > 0 {
		args = append(args, "tsc_early_khz="+strconv.Itoa(cpu.TSCKHz()))
	}
	return args
}

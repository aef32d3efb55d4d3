package bench

import (
	"bufio"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// The peers here launch a VMM straight from this process, with the arguments
// that a sandbox's has, and with no tool, cache or supervisor.

func chooseVMM(b *testing.B, name string) vmm.Driver {
	dirs, err := home.Find(benchHome)
	fatal.If(b, err)
	choice, err := platform.Choose(dirs, name)
	fatal.If(b, err)
	return choice.Driver
}

// floor times the least that QEMU can restore: 256 MiB, no disk, and a shell
// that answers one line.
func floor(b *testing.B) func() time.Duration {
	driver, kernel, dir := chooseVMM(b, "qemu"), kerneltest.Load(b), b.TempDir()
	initrd := filepath.Join(dir, "initramfs")
	fatal.If(b, kernel.WriteInitramfs(initrd, "/bin/busybox"))
	shell(b, `mkdir "$1.d"; cd "$1.d"; busybox cpio -id 'modules*' <"$1"; cp /bin/busybox .
		printf '%s\n' '#!/busybox sh' '/busybox mount -t devtmpfs dev /dev' \
			'for m in /modules/*; do /busybox insmod $m; done' \
			'while :; do while read line; do echo $line >&0; done <>/dev/vport0p1; /busybox sleep 0.1; done' >init
		chmod +x init; mkdir -p dev; find . | busybox cpio -o -H newc >"$1"`, initrd)

	// timeAnswer returns the time to the answer, and then calls after.
	timeAnswer := func(spec vmm.Spec, after func(vmm.VM)) time.Duration {
		spec.ID, spec.Dir, spec.CPUs, spec.Memory = machine.NewID(), b.TempDir(), 1, 256<<20
		began := time.Now()
		process, err := machine.Launch(driver, spec)
		fatal.If(b, err)
		m := machine.Own(driver, process, nil)
		defer m.Close()
		defer time.AfterFunc(time.Minute, func() { _ = m.Close() }).Stop()
		vm, err := driver.Connect(b.Context(), spec)
		fatal.If(b, m.Explain(err))
		defer vm.Close()
		channel, err := vm.Dial(b.Context())
		fatal.If(b, err)
		_, err = io.WriteString(channel, "line\n")
		fatal.If(b, err)
		_, err = bufio.NewReader(channel).ReadString('\n')
		took := time.Since(began)
		fatal.If(b, m.Explain(err))
		after(vm)
		return took
	}
	snapshot := &vmm.Restore{Memory: filepath.Join(dir, "memory"), State: filepath.Join(dir, "vmstate")}
	timeAnswer(vmm.Spec{Boot: &vmm.Boot{Kernel: kernel.Path, Initrd: initrd}}, func(vm vmm.VM) {
		time.Sleep(3 * time.Second) // lets the boot's last work end
		fatal.If(b, vm.Snapshot(b.Context(), snapshot.Memory, snapshot.State))
	})
	return func() time.Duration { return timeAnswer(vmm.Spec{Restore: snapshot}, func(vmm.VM) {}) }
}

// bareRestore times the VMM loading a template's files, up to the agent's reply.
func bareRestore(b *testing.B, ref string) func() time.Duration {
	var pulled struct{ Config *snapshotfmt.Config }
	fatal.If(b, json.Unmarshal([]byte(run(b, tool(benchHome, "sbxpull", "pull", "--json", ref))), &pulled))
	bundle, driver := snapshotfmt.BundleIn(exported(b, ref), pulled.Config), chooseVMM(b, pulled.Config.Platform.VMM)
	return func() time.Duration {
		dir := b.TempDir()
		defer os.RemoveAll(dir)
		disk := filepath.Join(dir, snapshotfmt.FileScratch)
		fatal.If(b, sparse.Copy(disk, bundle.Scratch))
		spec, err := machine.RestoreSpec(machine.NewID(), dir, *bundle, disk)
		fatal.If(b, err)
		began := time.Now()
		process, err := machine.Launch(driver, spec)
		fatal.If(b, err)
		m := machine.Own(driver, process, nil)
		defer m.Close()
		fatal.If(b, m.Connect(b.Context()))
		fatal.If(b, m.Guest.Renew(b.Context(), spec.ID))
		return time.Since(began)
	}
}

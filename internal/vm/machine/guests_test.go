package machine_test

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// inLab is set inside scripts/lab, where these tests run a real Firecracker.
var inLab = os.Getenv("SBX_LAB") != ""

func chooseDriver(t testing.TB) vmm.Driver {
	name := "qemu"
	if inLab {
		name = "firecracker"
	}
	choice, err := platform.Choose(home.Dirs{Cache: t.TempDir()}, name)
	if err != nil {
		t.Skip(err)
	}
	return choice.Driver
}

type layer []byte

func (l layer) Open() (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(l)), nil
}

// buildTemplate boots busybox under the real agent, and saves it.
func buildTemplate(t testing.TB, driver vmm.Driver, memory int64) snapshotfmt.Bundle {
	dir := t.TempDir()
	if os.Getenv("SBX_AGENT") == "" {
		t.Setenv("SBX_AGENT", filepath.Join(dir, "sbxagent"))
		if out, err := exec.Command("go", "build", "-o", dir, "github.com/sbxkit/sbxkit/cmd/sbxagent").CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	_, busybox := testimage.BusyboxBinary(t)
	entries := []testimage.Entry{testimage.Dir("bin"), testimage.File("bin/busybox", busybox).WithMode(0o755)}
	for name := range strings.FieldsSeq("sh cat head md5sum hostname nc wget sleep kill date rm dd sync") {
		entries = append(entries, testimage.Symlink("bin/"+name, "busybox"))
	}
	root := filepath.Join(t.TempDir(), "rootfs")
	_, err := rootfs.Write(t.Context(), root, []rootfs.Layer{layer(testimage.Tar(t, entries...))}, rootfs.Options{})
	fatal.If(t, err)
	vm, err := boot.Start(t.Context(), boot.Spec{
		Driver: driver, Kernel: kerneltest.Load(t), Dir: dir, Rootfs: root, CPUs: 1, Memory: memory, Disk: 1 << 30, Shm: memory,
	})
	fatal.If(t, err)
	defer vm.Close()
	bundle, err := vm.Snapshot(t.Context())
	fatal.If(t, err)
	return *bundle
}

// clone is a restored guest.
type clone struct {
	*machine.Machine
	t      testing.TB
	spec   vmm.Spec
	bundle snapshotfmt.Bundle
}

// restore starts a clone in dir that has heard nothing from its host yet.
func restore(t testing.TB, driver vmm.Driver, bundle snapshotfmt.Bundle, dir string) *clone {
	scratch := filepath.Join(t.TempDir(), "scratch")
	fatal.If(t, sparse.Copy(scratch, bundle.Scratch))
	spec, err := machine.RestoreSpec(machine.NewID(), dir, bundle, scratch)
	fatal.If(t, err)
	process, err := machine.Launch(driver, spec)
	fatal.If(t, err)
	c := &clone{Machine: machine.Own(driver, process, nil), t: t, spec: spec, bundle: bundle}
	c.bundle.Scratch = scratch
	t.Cleanup(func() {
		if fatal.If(t, c.Close()); t.Failed() {
			t.Log(c.Console().String())
		}
	})
	fatal.If(t, c.Connect(t.Context()))
	return c
}

func start(t testing.TB, driver vmm.Driver, bundle snapshotfmt.Bundle) *clone {
	c := restore(t, driver, bundle, t.TempDir())
	fatal.If(t, c.Guest.Renew(t.Context(), c.spec.ID))
	return c
}

func (c *clone) run(script string) string {
	c.t.Helper()
	var output bytes.Buffer
	exit, err := c.Guest.Exec(c.t.Context(), guest.Command{Argv: []string{"sh", "-ec", script}, Stdout: &output, Stderr: &output})
	if err != nil || exit.Code != 0 {
		c.t.Fatalf("%s: status %d, %v\n%s", script, exit.Code, err, &output)
	}
	return strings.TrimSpace(output.String())
}

// newFiles names the files of a capture.
func (c *clone) newFiles() (pages, state string) {
	name := filepath.Join(c.spec.Dir, machine.NewID())
	return name + ".pages", name + ".state"
}

// capture lets the guest run on, and returns the bundle of a clone with its pages file.
func (c *clone) capture() (bundle snapshotfmt.Bundle, pages string) {
	t, dir := c.t, c.t.TempDir()
	t.Helper()
	bundle = c.bundle
	bundle.Memory, bundle.Scratch = filepath.Join(dir, "memory"), filepath.Join(dir, "scratch")
	pages, bundle.VMState = c.newFiles()
	frozen, err := c.Freeze(t.Context())
	fatal.If(t, err)
	fatal.If(t, frozen.Save(t.Context(), pages, bundle.VMState))
	fatal.If(t, sparse.Copy(bundle.Scratch, c.bundle.Scratch))
	fatal.If(t, frozen.Thaw(t.Context()))
	ranges, err := frozen.Changed(t.Context())
	fatal.If(t, err)

	fatal.If(t, sparse.Copy(bundle.Memory, c.bundle.Memory))
	from, err := os.Open(pages)
	fatal.If(t, err)
	defer from.Close()
	to, err := os.OpenFile(bundle.Memory, os.O_WRONLY, 0)
	fatal.If(t, err)
	defer to.Close()
	var total int64
	for i, r := range ranges {
		if i > 0 && r.Offset <= ranges[i-1].End() {
			t.Fatalf("range %v follows %v", r, ranges[i-1])
		}
		n, err := io.Copy(io.NewOffsetWriter(to, r.Offset), io.NewSectionReader(from, r.Offset, r.Length))
		fatal.If(t, err)
		total += n
	}
	if total > c.spec.Memory/4 {
		t.Errorf("%d bytes are said to have changed", total)
	}
	return bundle, pages
}

package vmmtest

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/vmm"
)

// Template is a snapshot of the test guest, with a read-only drive, a writable
// one and a placeholder of each kind.
type Template struct {
	driver vmm.Driver
	spec   vmm.Spec
}

// Disk makes an ext4 image whose file "name" holds name.
func Disk(t testing.TB, name string) string {
	t.Helper()
	mkfs := testimage.Tool(t, "mkfs.ext4")
	tree, image := t.TempDir(), filepath.Join(AwkwardDir(t), name)
	fatal.If(t, os.WriteFile(filepath.Join(tree, "name"), []byte(name), 0o644))
	run(t, mkfs, "-q", "-O", "^has_journal", "-d", tree, image, "4M")
	fatal.If(t, os.Chmod(image, 0o600))
	return image
}

func run(t testing.TB, program string, args ...string) {
	t.Helper()
	if out, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", program, err, out)
	}
}

// Initramfs writes the test guest's initramfs and returns it with its kernel.
// $SBX_TEST_INIT names a prebuilt guest, since compiling in the lab takes minutes.
func Initramfs(t testing.TB) *vmm.Boot {
	t.Helper()
	k, dir := kerneltest.Load(t), AwkwardDir(t)
	program := os.Getenv("SBX_TEST_INIT")
	if program == "" {
		program = filepath.Join(t.TempDir(), "init")
		run(t, "go", "build", "-o", program, "github.com/sbxkit/sbxkit/vmm/internal/vmmtest/testdata/init")
	}
	boot := &vmm.Boot{Kernel: k.Path, Initrd: filepath.Join(dir, "initramfs")}
	fatal.If(t, k.WriteInitramfs(boot.Initrd, program))
	return boot
}

// Build boots the test guest, saves it, and removes the directory it ran in.
func Build(t testing.TB, driver vmm.Driver) Template {
	t.Helper()
	g := Start(t, driver, vmm.Spec{CPUs: 1, Memory: 192 << 20, Boot: Initramfs(t), Drives: []vmm.Drive{
		{ID: "rootfs", Path: Disk(t, "rootfs"), ReadOnly: true},
		{ID: "scratch", Path: Disk(t, "scratch")},
		{ID: "project", ReadOnly: true},
		{ID: "state", Durable: true},
	}})
	g.Expect("mount vda ro", "")
	g.Expect("read /vda/name", "rootfs")
	g.Expect("write /kept warm", "")

	spec, dir := g.Spec, AwkwardDir(t)
	spec.Dir, spec.Boot = "", nil
	spec.Restore = &vmm.Restore{Memory: filepath.Join(dir, "memory"), State: filepath.Join(dir, "vmstate")}
	if err := g.Snapshot(t.Context(), spec.Drives[0].Path, spec.Restore.State); err == nil {
		t.Fatal("Snapshot replaced an existing file")
	}
	fatal.If(t, g.Snapshot(t.Context(), spec.Restore.Memory, spec.Restore.State))
	if output := g.Stop(); !strings.Contains(output, "the test guest is up") {
		t.Errorf("the console is not in the output:\n%s", output)
	}
	fatal.If(t, os.RemoveAll(g.Spec.Dir))
	fatal.If(t, os.Remove(spec.Drives[1].Path))
	return Template{driver, spec}
}

// Spec returns the spec of a clone with its own writable drive, which holds name.
func (tpl Template) Spec(t testing.TB, name string) vmm.Spec {
	spec := tpl.spec
	spec.Restore = new(*spec.Restore)
	spec.Drives = append([]vmm.Drive(nil), spec.Drives...)
	spec.Drives[1].Path = Disk(t, name)
	return spec
}

// On returns tpl as another driver of the same VMM restores it.
func (tpl Template) On(driver vmm.Driver) Template { return Template{driver, tpl.spec} }

// Run checks the contract of vmm.Driver on clones of tpl.
func (tpl Template) Run(t *testing.T) {
	before := tpl.fingerprint(t)
	t.Run("ClonesAreApart", tpl.testClones)
	t.Run("PlaceholdersFilledAtRestore", func(t *testing.T) {
		spec := tpl.Spec(t, "scratch")
		spec.Drives[2].Path, spec.Drives[3].Path = Disk(t, "project"), Disk(t, "state")
		usePlaceholders(t, Start(t, tpl.driver, spec), spec.Drives[3].Path)
	})
	t.Run("PlaceholdersFilledLater", tpl.testAttach)
	for _, request := range []string{"reboot", "crash"} {
		t.Run("EndsOn_"+request, func(t *testing.T) {
			g := Start(t, tpl.driver, tpl.Spec(t, "scratch"))
			g.Send(request)
			g.Wait()
		})
	}
	t.Run("DamagedStateIsAnError", func(t *testing.T) {
		spec := tpl.Spec(t, "scratch")
		spec.Restore.State = Disk(t, "vmstate")
		if err := Launch(t, tpl.driver, spec).Connect(); err == nil {
			t.Fatal("a disk image was loaded as device state")
		}
	})
	if after := tpl.fingerprint(t); after != before {
		t.Errorf("the template's files changed from\n%s to\n%s", before, after)
	}
}

func (tpl Template) testClones(t *testing.T) {
	var clones []*Guest
	for i := range 8 {
		clones = append(clones, Launch(t, tpl.driver, tpl.Spec(t, "clone"+strconv.Itoa(i))))
	}
	for i, g := range clones {
		fatal.If(t, g.Connect())
		g.Expect("read /kept", "warm")
		g.Expect("write /kept used"+strconv.Itoa(i), "")
	}
	for i, g := range clones {
		g.Expect("read /kept", "used"+strconv.Itoa(i))
		g.Expect("mount vdb", "")
		g.Expect("read /vdb/name", "clone"+strconv.Itoa(i))
	}
}

func (tpl Template) testAttach(t *testing.T) {
	g := Start(t, tpl.driver, tpl.Spec(t, "scratch"))
	g.Expect("ping", "pong")
	project, state := Disk(t, "project"), Disk(t, "state")
	for id, path := range map[string]string{"rootfs": project, "unknown": project, "project": project + ".missing"} {
		if err := g.Attach(t.Context(), id, path); err == nil {
			t.Errorf("Attach(%s, %s) succeeded", id, filepath.Base(path))
		}
	}
	fatal.If(t, g.Attach(t.Context(), "project", project))
	fatal.If(t, g.Attach(t.Context(), "state", state))
	usePlaceholders(t, g, state)
}

func usePlaceholders(t *testing.T, g *Guest, state string) {
	t.Helper()
	if reply := g.Ask("write /dev/vdc damage"); !strings.HasPrefix(reply, "error") {
		t.Error("the guest wrote to a read-only drive")
	}
	g.Expect("mount vdc ro", "")
	g.Expect("read /vdc/name", "project")
	g.Expect("mount vdd", "")
	g.Expect("write /vdd/name lasting-words", "")
	g.Stop()
	image, err := os.ReadFile(state)
	fatal.If(t, err)
	if !strings.Contains(string(image), "lasting-words") {
		t.Error("what the guest wrote is not in the state drive")
	}
	if got, want := attributes(t, state), attributes(t, Disk(t, "fresh")); got != want {
		t.Errorf("the state drive was left as %s, not %s", got, want)
	}
}

// fingerprint covers the content, owner and mode of the files that clones share.
func (tpl Template) fingerprint(t *testing.T) (text string) {
	for _, path := range []string{tpl.spec.Restore.Memory, tpl.spec.Restore.State, tpl.spec.Drives[0].Path} {
		f, err := os.Open(path)
		fatal.If(t, err)
		sum := crc32.NewIEEE()
		_, err = io.Copy(sum, f)
		fatal.If(t, errors.Join(err, f.Close()))
		text += fmt.Sprintf("%s %s %x\n", filepath.Base(path), attributes(t, path), sum.Sum32())
	}
	return text
}

func attributes(t *testing.T, path string) string {
	var stat syscall.Stat_t
	fatal.If(t, syscall.Stat(path, &stat))
	return fmt.Sprintf("%d:%d mode %o, %d links", stat.Uid, stat.Gid, stat.Mode, stat.Nlink)
}

package firecracker_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
	"github.com/sbxkit/sbxkit/vmm/internal/vmmtest"
)

func emptyFile(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "file")
	fatal.If(t, os.WriteFile(path, nil, 0o600))
	return path
}

func bootSpec(t testing.TB) vmm.Spec {
	return vmm.Spec{CPUs: 2, Memory: 1 << 20, Boot: &vmm.Boot{Kernel: emptyFile(t), Initrd: emptyFile(t), Args: []string{"A=b"}}, Drives: []vmm.Drive{
		{ID: "rootfs", Path: emptyFile(t), ReadOnly: true}, {ID: "scratch", Path: emptyFile(t)}, {ID: "state", Durable: true},
	}}
}

// save snapshots g, removes its directory and returns the spec of a clone.
func save(t testing.TB, g *vmmtest.Guest) vmm.Spec {
	spec, dir := bootSpec(t), t.TempDir()
	spec.Boot, spec.Restore = nil, &vmm.Restore{Memory: filepath.Join(dir, "m"), State: filepath.Join(dir, "s")}
	fatal.If(t, g.Snapshot(t.Context(), spec.Restore.Memory, spec.Restore.State))
	g.Stop()
	fatal.If(t, os.RemoveAll(g.Spec.Dir))
	return spec
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func refused(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", parts)
	}
	contains(t, err.Error(), parts...)
}

func TestStrictAPIRefusesNothing(t *testing.T) {
	for _, version := range []string{"1.15.0", "1.16.1"} {
		t.Run(version, func(t *testing.T) {
			driver := fakeDriver(t, version, "")
			built := vmmtest.Start(t, driver, bootSpec(t))
			spec := save(t, built)
			contains(t, built.Stop(), ` A=b"`, `"cache_type":"Writeback","drive_id":"state"`, `"drive_id":"rootfs","is_read_only":true`)

			clone, state := vmmtest.Start(t, driver, spec), emptyFile(t)
			clone.Expect(`"echo"`, "greeting") // it came in one write with the handshake
			fatal.If(t, clone.Attach(t.Context(), "state", state))
			refused(t, clone.Attach(t.Context(), "state", state), "already holds")
			refused(t, clone.Snapshot(t.Context(), state+"1", state+"2"), "restored")
			output := clone.Stop()
			contains(t, output, "opened "+spec.Drives[0].Path, "opened "+spec.Drives[1].Path, "opened "+state)
			if waited := strings.Contains(output, "vsock CONNECT 1\n"); waited != (version == "1.15.0") {
				t.Errorf("waited for the vsock reset: %v", waited)
			}
		})
	}
}

func TestCPUTemplates(t *testing.T) {
	for template, want := range map[string]string{
		"t2s":                       `PUT /machine-config {"cpu_template":"T2S"`,
		` {"cpuid_modifiers": []} `: `PUT /cpu-config {"cpuid_modifiers":[]}`,
	} {
		spec := bootSpec(t)
		spec.Boot.CPUTemplate = template
		contains(t, vmmtest.Start(t, fakeDriver(t, "1.16.1", ""), spec).Stop(), want)
	}
	spec := bootSpec(t)
	spec.Boot.CPUTemplate = `{"cpuid": []}`
	refused(t, vmmtest.Launch(t, fakeDriver(t, "1.16.1", ""), spec).Connect(), "/cpu-config", "unknown field `cpuid`")
}

func TestProbe(t *testing.T) {
	info, err := firecracker.Probe(t.Context(), fakePath(t, "1.17.0-dev", ""))
	if err != nil || info.Version != "1.17.0" || info.SnapshotVersion != "10.0.0" {
		t.Errorf("Probe = %+v, %v", info, err)
	}
	for version, want := range map[string]string{"1.16.0": "known to be bad", "1.14.4": "install 1.15 or later"} {
		_, err := firecracker.Probe(t.Context(), fakePath(t, version, ""))
		refused(t, err, version, want)
	}
}

func TestEarlyEndIsNoticed(t *testing.T) {
	g := vmmtest.Launch(t, fakeDriver(t, "1.16.1", "dies"), bootSpec(t))
	refused(t, g.Connect(), "Firecracker has ended")
	contains(t, g.Wait(), "no KVM here")
}

func TestSilentAgentIsABoundedError(t *testing.T) {
	driver := fakeDriver(t, "1.16.1", "deaf")
	g := vmmtest.Launch(t, driver, bootSpec(t))
	vm, err := driver.Connect(t.Context(), g.Spec)
	fatal.If(t, err)
	defer vm.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = vm.Dial(ctx)
	refused(t, err, "the guest's agent")
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v is not a deadline", err)
	}
	g.Stop()
	_, err = vm.Dial(t.Context())
	refused(t, err, "Firecracker has ended")
}

func TestSnapshotIsNeverALink(t *testing.T) {
	g, dir := vmmtest.Start(t, fakeDriver(t, "1.16.1", "links"), bootSpec(t)), t.TempDir()
	refused(t, g.Snapshot(t.Context(), filepath.Join(dir, "m"), filepath.Join(dir, "s")), "not a plain file")
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestBadSpecs(t *testing.T) {
	driver := fakeDriver(t, "1.16.1", "")
	for want, change := range map[string]func(*vmm.Spec){
		"either a kernel or a snapshot": func(s *vmm.Spec) { s.Boot = nil },
		"letters and digits":            func(s *vmm.Spec) { s.ID = "a/../b" },
		`drive id "x/y"`:                func(s *vmm.Spec) { s.Drives[0].ID = "x/y" },
		"two drives":                    func(s *vmm.Spec) { s.Drives[0].ID = "state" },
		"1 to 32 CPUs":                  func(s *vmm.Spec) { s.CPUs = 33 },
		"whole number of MiB":           func(s *vmm.Spec) { s.Memory++ },
		"no such file":                  func(s *vmm.Spec) { s.Drives[1].Path += "x" },
		"holds 0 bytes": func(s *vmm.Spec) {
			s.Boot, s.Restore = nil, &vmm.Restore{Memory: emptyFile(t), State: emptyFile(t)}
		},
	} {
		spec := bootSpec(t)
		spec.ID, spec.Dir = "id", t.TempDir()
		change(&spec)
		_, err := driver.Launch(spec, vmm.Files{})
		refused(t, err, want)
	}
}

// BenchmarkRestoreOfAFake times the driver: the mock itself sleeps for 8 ms.
func BenchmarkRestoreOfAFake(b *testing.B) {
	driver := fakeDriver(b, "1.16.1", "")
	spec := save(b, vmmtest.Start(b, driver, bootSpec(b)))
	vmmtest.Benchmark(b, driver, spec, `"echo"`)
}

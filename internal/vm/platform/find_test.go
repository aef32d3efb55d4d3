package platform

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// machine is a PATH of scripts that report a version and log each run. No real
// VMM is within its reach.
type machine struct {
	t           testing.TB
	bin, probes string
}

func newMachine(t testing.TB) machine {
	m := machine{t, t.TempDir(), t.TempDir()}
	t.Setenv("PATH", m.bin)
	t.Setenv("SBX_FIRECRACKER", "")
	t.Setenv("SBX_JAILER", "off")
	m.install(qemu.Program(), "QEMU emulator version 7.2.19 (Debian 1:7.2+dfsg)", "")
	return m
}

func (m machine) install(name, version, format string) string {
	path := filepath.Join(m.bin, name)
	script := fmt.Sprintf("#!/bin/sh\necho \"$0\" >> '%s/ran'\n[ \"$1\" = --snapshot-version ] && echo '%s' || echo '%s'\n", m.bin, format, version)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(script), 0o755)); err != nil {
		m.t.Fatal(err)
	}
	return path
}

func (m machine) ran() string {
	log, _ := os.ReadFile(filepath.Join(m.bin, "ran"))
	return string(log)
}

func (m machine) profile(flags string, openKVM func() error) Profile {
	p := Profile{Version: profileVersion, Arch: "amd64", CPU: iceLake(flags)}
	p.findVMMs(m.probes, openKVM)
	return p
}

func kvmOpens() error { return nil }

func chosen(t *testing.T, p Profile, want string) (vmm.Info, Choice) {
	t.Helper()
	choice, err := p.Choose(want)
	if err != nil {
		t.Fatal(err)
	}
	return choice.Driver.Info(), choice
}

func TestWithoutTheCPUFlagNothingTouchesKVM(t *testing.T) {
	m := newMachine(t)
	m.install("firecracker", "Firecracker v1.16.1", "v10.0.0")
	p := m.profile("sse2", func() error { t.Error("/dev/kvm was opened"); return nil })
	if strings.Contains(m.ran(), "firecracker") {
		t.Error("Firecracker was run")
	}
	info, choice := chosen(t, p, "auto")
	if info.Name != "qemu" || !info.Emulated || info.SnapshotVersion != "7.2" || !choice.FellBack {
		t.Errorf("chose %+v, %+v", info, choice)
	}
	mentions(t, choice.Reason, "vmx", "svm")
	if _, choice := chosen(t, p, "QEMU"); choice.FellBack {
		t.Error("an explicit choice is no fall-back")
	}
	_, err := p.Choose("firecracker")
	mentions(t, err, "cannot run here", "vmx")
	_, err = p.Choose("vmware")
	mentions(t, err, "vmware", "auto, firecracker or qemu")
}

func TestAuto(t *testing.T) {
	m := newMachine(t)
	if info, choice := chosen(t, m.profile("svm", kvmOpens), ""); info.Name != "qemu" || info.Emulated {
		t.Errorf("with KVM and no Firecracker, chose %+v", info)
	} else {
		mentions(t, choice.Reason, "not on PATH")
	}
	m.install("firecracker", "Firecracker v1.16.1", "v10.0.0")
	if info, choice := chosen(t, m.profile("vmx", kvmOpens), "auto"); info.Name != "firecracker" || choice.FellBack {
		t.Errorf("with both, chose %+v", info)
	}
	denied := func() error { return errors.New("denied") }
	if info, choice := chosen(t, m.profile("vmx", denied), "auto"); !info.Emulated || choice.Reason != "denied" {
		t.Errorf("without access to KVM, chose %+v, %+v", info, choice)
	}
	t.Setenv("PATH", "")
	_, err := m.profile("vmx", kvmOpens).Choose("auto")
	mentions(t, err, "no VMM", "SBX_FIRECRACKER", "apt-get install")
}

func TestSeveralFirecrackers(t *testing.T) {
	m := newMachine(t)
	m.install("all/firecracker-v1.15.1-x86_64", "Firecracker v1.15.1", "v9.0.0")
	m.install("all/firecracker-v1.16.0-x86_64", "Firecracker v1.16.0", "v10.0.0")
	m.install("all/firecracker-v1.16.1-x86_64", "Firecracker v1.16.1", "v10.0.0")
	m.install("all/firecracker-v1.16.1-x86_64.debug", "", "")
	m.install("all/jailer-v1.16.1-x86_64", "", "")
	t.Setenv("SBX_FIRECRACKER", m.install("next", "Firecracker v1.17.0", "v11.0.0")+":"+m.bin+"/all::"+m.bin+"/typo")
	p := m.profile("vmx", kvmOpens)
	var versions []string
	for _, info := range p.Installed("firecracker") {
		versions = append(versions, info.Version)
	}
	if diff := cmp.Diff([]string{"1.17.0", "1.16.1", "1.15.1"}, versions); diff != "" {
		t.Error(diff)
	}
	mentions(t, p.Unusable["firecracker"], "1.16.0, known to be bad", "/typo")
	if strings.Contains(m.ran(), "debug") || strings.Contains(m.ran(), "jailer") {
		t.Errorf("ran %s", m.ran())
	}
}

func TestBuildsPassOverAnOldFirecracker(t *testing.T) {
	p := Profile{VMMs: []vmm.Info{fc15, fc16, qemu7}}
	if info, _ := chosen(t, p, "auto"); info != fc16 {
		t.Errorf("chose %+v", info)
	}
	p.VMMs = []vmm.Info{fc15, qemu7}
	_, choice := chosen(t, p, "auto")
	mentions(t, choice.Reason, "1.15.1", "1.16.1 or later")
	_, err := p.Choose("firecracker")
	mentions(t, err, "1.15.1", "1.16.1 or later")
}

func TestProbesAreRememberedUntilAnUpgrade(t *testing.T) {
	m := newMachine(t)
	m.install("firecracker", "Firecracker v1.15.1", "v9.0.0")
	first, ran := m.profile("vmx", kvmOpens), m.ran()
	if diff := cmp.Diff(first, m.profile("vmx", kvmOpens)); diff != "" || m.ran() != ran {
		t.Errorf("the second look ran %q, and differs by %s", strings.TrimPrefix(m.ran(), ran), diff)
	}
	m.install("firecracker", "Firecracker v1.16.1", "v10.0.0")
	if info, _ := chosen(t, m.profile("vmx", kvmOpens), "auto"); info.Version != "1.16.1" {
		t.Errorf("after an upgrade the version is %s", info.Version)
	}
}

func TestFindJailer(t *testing.T) {
	m := newMachine(t)
	info := vmm.Info{Path: m.install("release/firecracker-v1.16.1-x86_64", "", "")}
	expect := func(setting string, root bool, want string) {
		t.Helper()
		t.Setenv("SBX_JAILER", setting)
		if path, err := findJailer(info, root); err != nil && want != "" {
			mentions(t, err, want)
		} else if path != want || err != nil {
			t.Errorf("SBX_JAILER=%s: got %q, %v; want %q", setting, path, err, want)
		}
	}
	expect("", false, "")
	expect("Off", true, "")
	expect("", true, "set SBX_JAILER to its path or to off")
	expect("", true, m.install("jailer", "", ""))
	expect("", true, m.install("release/jailer-v1.16.1-x86_64", "", ""))
	own := m.install("own", "", "")
	expect(own, true, own)
	expect(own, false, "needs root")
	expect(own+"typo", true, "no such file")
}

func TestReadProfile(t *testing.T) {
	want, file := newMachine(t).profile("vmx", kvmOpens), filepath.Join(t.TempDir(), "host.json")
	read := func(text string) (Profile, error) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return ReadProfile(file)
	}
	text, _ := json.MarshalIndent(want, "", " ")
	got, err := read("\ufeff" + strings.ReplaceAll(string(text), "\n", "\r\n"))
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v %s", err, diff)
	}
	for text, want := range map[string]string{"": "doctor --profile", `{"checks": []}`: "doctor --profile", `{"profileVersion": 2}`: "upgrade"} {
		_, err := read(text)
		mentions(t, err, file, want)
	}
}

func TestDescribe(t *testing.T) {
	const guest = "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 106\nmodel name\t: Ice Lake\nflags\t\t: sse2 avx\n\nprocessor\t: 1\nflags\t: other\n"
	describe := func(info vmm.Info, template string) (p Profile, got string) {
		driver, err := Driver(info)
		if err != nil {
			t.Fatal(err)
		}
		built, err := Describe(driver, []byte(guest), template)
		if diff := cmp.Diff(iceLake("avx sse2"), built.GuestCPU); err != nil || diff != "" {
			t.Fatalf("%v %s", err, diff)
		}
		p = Profile{Arch: runtime.GOARCH, Kernel: built.HostKernel, CPU: built.HostCPU, VMMs: []vmm.Info{info}}
		if err := p.Accepts(built, Overrides{}); err != nil {
			t.Errorf("the builder refuses its own template: %v", err)
		}
		return p, built.CPUTemplate
	}
	if host, template := describe(fc16, "t2s"); host.Kernel == "" || host.CPU.Vendor == "" || template != "T2S" {
		t.Errorf("on KVM, recorded %+v and %q", host, template)
	}
	_, template := describe(fc16, `{"cpuid_modifiers": []}`)
	mentions(t, template, "sha256:")
	emulator := qemu7
	emulator.Emulated = true
	if host, _ := describe(emulator, ""); host.Kernel != "" || host.CPU.Vendor != "" {
		t.Errorf("under emulation, recorded %+v", host)
	}
}

func BenchmarkHostProfile(b *testing.B) {
	dirs := home.Dirs{Cache: newMachine(b).probes}
	for b.Loop() {
		if _, err := HostProfile(dirs); err != nil {
			b.Fatal(err)
		}
	}
}

package config_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/vmm"
)

func load(t testing.TB, dir, name, text string) (config.Config, error) {
	if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return config.Load(home.Dirs{Config: dir})
}

const example = `keys: [ci.pub, /etc/other.pub]
Cache-Size: 100 gb
lazy_timeout: 1 min
allow_other_host: yes
cgroup_parent: /sys/fs/cgroup/machine.slice/
cpu_weight: 2500
vmm_memory: 1G
limits: {sandboxes: 40, CPUs: 64, memory: 20g, disk: 1 TiB, overcommit: 1.5}
proxy: proxy.internal:3128
headers: {X-Team: agents}
mirrors:
  - 127.0.0.1:5000
  - {origin: "s3://far", location: "s3://near/copy", headers: {X-Zone: a}}
`

func TestLoad(t *testing.T) {
	for _, name := range []string{"config.yaml", "config.yml"} {
		dir := t.TempDir()
		got, err := load(t, dir, name, "\ufeff"+strings.ReplaceAll(example, "\n", "\r\n"))
		want := config.Config{
			Keys: []string{filepath.Join(dir, "ci.pub"), "/etc/other.pub"}, AllowOtherHost: true,
			CacheSize: 100 << 30, LazyTimeout: time.Minute, Jail: vmm.Jail{CgroupParent: "machine.slice", CPUWeight: 2500, MemoryRoom: 1 << 30},
			Proxy: "http://proxy.internal:3128", Headers: map[string]string{"X-Team": "agents"},
			Mirrors: []registry.Mirror{{Location: "127.0.0.1:5000"}, {Origin: "s3://far", Location: "s3://near/copy", Headers: map[string]string{"X-Zone": "a"}}},
		}
		want.Limits.Sandboxes, want.Limits.CPUs, want.Limits.Memory, want.Limits.Disk, want.Limits.Overcommit = 40, 64, 20<<30, 1<<40, 1.5
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Error(err, diff)
		}
	}
}

func TestNoFileIsTheDefaultButABrokenLinkIsNot(t *testing.T) {
	dirs := home.Dirs{Config: t.TempDir()}
	if got, err := config.Load(dirs); err != nil || !cmp.Equal(got, config.Default()) {
		t.Errorf("got %+v, %v", got, err)
	}
	if err := os.Symlink("gone", dirs.ConfigFile()); err != nil {
		t.Fatal(err)
	}
	if _, err := config.Load(dirs); err == nil {
		t.Error("a link to nothing was taken for no file")
	}
}

func TestMistakesHaveTheirLine(t *testing.T) {
	for _, mistake := range []string{
		"key: ci.pub", "cache_size: 20", "lazy_timeout: 0s", "cgroup_parent: ../x", "cpu_weight: 0", "vmm_memory: 1M", "proxy: ftp://host",
		`headers: {X-A: "1\r\nX-B: 2"}`, "mirrors: [{origin: example.com}]",
		"limits: 3", "limits: {sandbox: 3}", "limits: {cpus: -1}", "limits: {memory: 20}", "limits: {overcommit: 0.5}", "limits: {overcommit: nan}",
	} {
		if _, err := load(t, t.TempDir(), "config.yaml", "# a host\n"+mistake); err == nil || !strings.Contains(err.Error(), "config.yaml:2") {
			t.Errorf("%s: got %v", mistake, err)
		}
	}
}

func FuzzLoad(f *testing.F) {
	f.Add(example)
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := load(t, dir, "config.yaml", text); err == nil && (c.LazyTimeout <= 0 || c.CacheSize < 0) {
			t.Errorf("accepted %+v", c)
		}
	})
}

// Package config reads a host's one optional configuration file.
package config

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/vmm"
)

// Config is a host's settings.
type Config struct {
	// Keys are the paths of the public keys that templates must be signed by.
	Keys []string
	// AllowEmulated and AllowOtherHost are as in platform.Overrides.
	AllowEmulated, AllowOtherHost bool
	// CacheSize is the size that the cache is trimmed to. Zero is no limit.
	CacheSize int64
	// LazyTimeout is how long a lazily started sandbox waits for a page.
	LazyTimeout time.Duration
	// Jail says where jailed VMMs run, and within what limits.
	Jail vmm.Jail
	// Limits are as in sandbox.Limits.
	Limits struct {
		Sandboxes, CPUs int
		Memory, Disk    int64
		Overcommit      float64
	}

	Mirrors []registry.Mirror
	Proxy   string
	Headers map[string]string
}

// Default is the configuration of a host that has no file.
func Default() Config { return Config{CacheSize: 32 * units.GiB, LazyTimeout: 30 * time.Second} }

// Load reads the file in dirs, if there is one.
func Load(dirs home.Dirs) (Config, error) {
	c, path := Default(), dirs.ConfigFile()
	// Lstat, since a dangling link must not switch off the keys in its target.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		misnamed := strings.TrimSuffix(path, ".yaml") + ".yml"
		if _, err := os.Lstat(misnamed); err != nil {
			return c, nil //nolint:nilerr // there is no file under either name
		}
		path = misnamed
	}
	if err := yamlfile.Read(path, c.fields().Decode); err != nil {
		return Config{}, err
	}
	for i, key := range c.Keys {
		if !filepath.IsAbs(key) && !strings.HasPrefix(key, "env://") {
			c.Keys[i] = filepath.Join(filepath.Dir(path), key)
		}
	}
	return c, nil
}

// Registry says how this host reaches stores.
func (c Config) Registry(dirs home.Dirs, log *slog.Logger) registry.Options {
	return registry.Options{
		LocalDir: dirs.Store(), ManifestDir: filepath.Join(dirs.Cache, "manifests"),
		Mirrors: c.Mirrors, Proxy: c.Proxy, Headers: c.Headers, Logf: logging.Logf(log),
	}
}

// Images says how this host reaches the registries of container images. The
// headers are for its own stores, and may hold a secret.
func (c Config) Images(dirs home.Dirs, log *slog.Logger) registry.Options {
	c.Headers = nil
	return c.Registry(dirs, log)
}

func (c *Config) fields() yamlfile.Fields {
	return yamlfile.Fields{
		"keys":             yamlfile.Strings(&c.Keys),
		"allow_emulated":   yamlfile.Bool(&c.AllowEmulated),
		"allow_other_host": yamlfile.Bool(&c.AllowOtherHost),
		"cache_size":       yamlfile.Size(&c.CacheSize),
		"lazy_timeout": yamlfile.Duration(&c.LazyTimeout).Then(func() error {
			if c.LazyTimeout <= 0 {
				return errors.New("it must be more than zero, like 30s")
			}
			return nil
		}),
		"cgroup_parent": yamlfile.Value(&c.Jail.CgroupParent, parseCgroup),
		"cpu_weight":    yamlfile.Int(&c.Jail.CPUWeight, 1, 10_000),
		"vmm_memory": yamlfile.Size(&c.Jail.MemoryRoom).Then(func() error {
			if c.Jail.MemoryRoom < 16*units.MiB {
				return errors.New("a VMM needs at least 16MiB beside its guest")
			}
			return nil
		}),
		"limits": yamlfile.Fields{
			"sandboxes":  yamlfile.Int(&c.Limits.Sandboxes, 0, 1_000_000),
			"cpus":       yamlfile.Int(&c.Limits.CPUs, 0, 1_000_000),
			"memory":     yamlfile.Size(&c.Limits.Memory),
			"disk":       yamlfile.Size(&c.Limits.Disk),
			"overcommit": yamlfile.Value(&c.Limits.Overcommit, parseOvercommit),
		}.Decode,
		"mirrors": yamlfile.List(&c.Mirrors, mirror),
		"proxy":   yamlfile.Value(&c.Proxy, parseProxy),
		"headers": headers(&c.Headers),
	}
}

// mirror decodes a mapping, or a location alone.
func mirror(m *registry.Mirror) yamlfile.Decoder {
	return yamlfile.Decoder(func(n yamlfile.Node) error {
		if !n.IsMap() {
			return n.Decode(yamlfile.String(&m.Location))
		}
		return yamlfile.Fields{
			"origin":   yamlfile.String(&m.Origin),
			"location": yamlfile.String(&m.Location),
			"headers":  headers(&m.Headers),
		}.Decode(n)
	}).Then(func() error { return m.Validate() })
}

func headers(dst *map[string]string) yamlfile.Decoder {
	return yamlfile.StringMap(dst).Then(func() error {
		for name, value := range *dst {
			if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
				return fmt.Errorf("%q is not a header's name, or its value is more than a line of text", name)
			}
		}
		return nil
	})
}

func parseCgroup(s string) (string, error) {
	path := strings.Trim(strings.TrimPrefix(s+"/", "/sys/fs/cgroup/"), "/")
	if path != "" && !filepath.IsLocal(path) {
		return "", errors.New("write a cgroup's path under /sys/fs/cgroup, like machine.slice")
	}
	return path, nil
}

func parseOvercommit(s string) (float64, error) {
	if n, err := strconv.ParseFloat(strings.TrimSpace(s), 64); err == nil && n >= 1 && n <= 1000 {
		return n, nil
	}
	return 0, fmt.Errorf("%q is not a number from 1 to 1000: write 1 to count every guest's whole memory", s)
}

func parseProxy(s string) (string, error) {
	if !strings.Contains(s, "://") {
		s = "http://" + s
	}
	u, err := url.Parse(s)
	if err != nil || u.Host == "" || !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, u.Scheme) {
		return "", errors.New("write it like http://HOST:PORT or socks5://HOST:PORT")
	}
	return s, nil
}

package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// lowSpace is about what building or unpacking a browser template takes.
const lowSpace = 4 * units.GiB

// needed reports on something that the tool cannot do without. Our errors name their own fix.
func needed(name, detail string, err error) Check {
	if err != nil {
		return Check{Name: name, Status: Failure, Detail: err.Error()}
	}
	return Check{Name: name, Status: OK, Detail: detail}
}

func checkAgent() Check {
	path, err := boot.AgentPath()
	if err == nil {
		err = kernel.CheckInit(path)
	}
	return needed("sbxagent", path, err)
}

func checkKernel(ctx context.Context, dirs home.Dirs) Check {
	if source := os.Getenv("SBX_KERNEL"); source != "" {
		settings, _ := config.Load(dirs) // a build reports a bad file
		k, err := kernel.LoadVia(ctx, source, dirs.Kernels(), settings.Images(dirs, nil), nil)
		if err != nil {
			return needed("kernel", "", err)
		}
		return needed("kernel", k.Release+", from SBX_KERNEL", nil)
	}
	packages, err := kernel.Packages(ctx)
	if err == nil {
		return needed("kernel", strings.Join(packages, ", ")+", from apt", nil)
	}
	if own := kernel.Own(); own != "" {
		return needed("kernel", own+", this machine's own", nil)
	}
	return Check{"kernel", Warning, "no guest kernel to download: " + err.Error(), kernel.Advice}
}

func checkConfig(dirs home.Dirs) Check {
	settings, err := config.Load(dirs)
	if err == nil {
		_, err = sign.LoadKeys(settings.Keys...)
	}
	detail := dirs.ConfigFile()
	if _, err := os.Stat(detail); err != nil {
		detail = "the defaults: there is no " + detail
	}
	return needed("config", detail, err)
}

func checkFUSE(consequence string) Check {
	if err := lazyfs.Available(); err != nil {
		return Check{"fuse", Warning, fmt.Sprintf("%v: %s", err, consequence), "install fuse3, and let this user read and write /dev/fuse; in a container, add that device"}
	}
	return Check{Name: "fuse", Status: OK, Detail: "/dev/fuse"}
}

func checkStorage(dirs home.Dirs) []Check {
	dir, err := probeDir(dirs.Cache)
	if err != nil {
		return []Check{{"cache", Failure, err.Error(), "set SBX_HOME to a directory that this user can write"}}
	}
	defer os.RemoveAll(dir)
	_, free, _ := diskspace.Measure(dir)
	space := Check{Name: "cache", Status: OK, Detail: fmt.Sprintf("%s, with %s free", dirs.Cache, units.FormatSize(free))}
	if free < lowSpace {
		space.Status, space.Fix = Warning, "run sbxpull gc, or set SBX_HOME to a larger disk"
	}
	return []Check{space, checkReflinks(dir)}
}

// probeDir makes a directory in cache with one file, "original", in it.
func probeDir(cache string) (string, error) {
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(cache, "doctor")
	if err != nil {
		return "", err
	}
	if err := os.WriteFile(filepath.Join(dir, "original"), make([]byte, 4096), 0o600); err != nil {
		return "", errors.Join(err, os.RemoveAll(dir))
	}
	return dir, nil
}

func checkReflinks(dir string) Check {
	if sparse.Clone(filepath.Join(dir, "clone"), filepath.Join(dir, "original")) != nil {
		return Check{"reflinks", Warning, "none here: each sandbox's disk is a copy, made ahead of time", "for bursts of restores, keep the cache on XFS or Btrfs"}
	}
	return Check{Name: "reflinks", Status: OK, Detail: "each sandbox's disk shares its template's blocks"}
}

package kernel

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
)

const aptLists = "/var/lib/apt/lists"

// choice remembers what apt offered, since asking it takes a second.
type choice struct {
	Lists    string   `json:"lists"` // the stamp of aptLists
	Packages []string `json:"packages"`
}

// fromDistribution loads the newest kernel that the machine's apt lists offer.
// If that cannot be had, the last one that could is good enough.
func (l *loader) fromDistribution(ctx context.Context) (*Kernel, error) {
	memo := filepath.Join(l.dir, "distribution.json")
	var last choice
	_ = atomicfile.ReadJSON(memo, &last) // a damaged memo is as good as none
	previous, missing := readEntry(l.entry(fmt.Sprint(last.Packages)))
	now := choice{Lists: Stamp(aptLists)}
	if missing == nil && last.Lists == now.Lists {
		return previous, nil
	}

	var k *Kernel
	var err error
	if now.Packages, err = Packages(ctx); err == nil {
		k, err = l.cached(ctx, fmt.Sprint(now.Packages), func(tmp string) (packed, error) {
			return l.download(ctx, now.Packages, tmp)
		})
	}
	switch {
	case err == nil:
		text, _ := json.Marshal(now)
		_ = atomicfile.WriteBytes(memo, text) // it only saves time; unlike a record, it is for other users too
		return k, nil
	case missing == nil && ctx.Err() == nil:
		l.log.Warn("keeping the cached kernel "+previous.Release, "error", err)
		return previous, nil
	}
	// A download that failed may work next time, and then with the same kernel as elsewhere.
	if own := Own(); own != "" && len(now.Packages) == 0 && ctx.Err() == nil {
		if k, err = l.fromOwn(ctx, own); err == nil {
			return k, nil
		}
		err = fmt.Errorf("%s: %w", own, err)
	}
	return nil, fmt.Errorf("getting the distribution's kernel: %w; %s", err, Advice)
}

func (l *loader) fromOwn(ctx context.Context, image string) (*Kernel, error) {
	found := packed{image, []string{hostRoot}}
	return l.cached(ctx, found.identity(), func(string) (packed, error) {
		l.log.Info("apt offers no kernel, so guests get this machine's own: " + image)
		return found, nil
	})
}

// Advice says how to get a guest kernel on a machine that has no default.
const Advice = "give one with --kernel or SBX_KERNEL: a vmlinuz that this user can read, as from `dnf install kernel`, " +
	"or Debian's linux-image-VERSION-cloud-ARCH .deb file, which is unpacked here without dpkg"

// hostRoot is replaced in tests.
var hostRoot = "/"

// Own returns a kernel that is installed on this machine and that this user can
// read, the running one if possible, or else "". It is the default without apt.
func Own() string {
	running, _ := os.ReadFile(filepath.Join(hostRoot, "proc/sys/kernel/osrelease")) // else any will do
	for _, release := range []string{strings.TrimSpace(string(running)), "[0-9]*"} {
		for _, pattern := range []string{"usr/lib/modules/" + release + "/vmlinuz", "boot/vmlinuz-" + release} {
			paths, _ := filepath.Glob(filepath.Join(globEscape(hostRoot), pattern))
			for _, path := range slices.Backward(paths) {
				if unix.Access(path, unix.R_OK) == nil && !strings.Contains(path, "-rescue-") {
					return path
				}
			}
		}
	}
	return ""
}

// Packages names the apt packages that hold the distribution's kernel for
// virtual machines. It downloads nothing.
func Packages(ctx context.Context) ([]string, error) {
	if _, err := exec.LookPath("apt-cache"); err != nil {
		return nil, errors.New("this machine has no apt")
	}
	// Debian 12's own kernel, 6.1, lacks VMGenID, so its 6.12 comes first.
	for _, meta := range []string{"linux-image-6.12-cloud-" + runtime.GOARCH, "linux-image-cloud-" + runtime.GOARCH, "linux-image-virtual"} {
		var packages []string
		for queue := []string{meta}; len(queue) > 0; queue = queue[1:] {
			for _, name := range kernelDependencies(ctx, queue[0]) {
				if !slices.Contains(packages, name) {
					packages, queue = append(packages, name), append(queue, name)
				}
			}
		}
		if len(packages) > 0 {
			return packages, ctx.Err()
		}
	}
	return nil, errors.Join(ctx.Err(), errors.New("apt knows no kernel package: run apt-get update"))
}

// kernelDependencies returns the dependencies of a package that hold a kernel
// or its modules. An unknown package has none.
func kernelDependencies(ctx context.Context, name string) (names []string) {
	out, _ := apt(ctx, "", "apt-cache", "depends", "-o", "APT::Cmd::Pattern-Only=true", name)
	for line := range strings.Lines(out) {
		dependency, ok := strings.CutPrefix(strings.TrimSpace(line), "Depends: ")
		for _, prefix := range []string{"linux-image-", "linux-binary-", "linux-modules-"} {
			if ok && strings.HasPrefix(dependency, prefix) {
				names = append(names, dependency)
			}
		}
	}
	return names
}

func (l *loader) download(ctx context.Context, packages []string, tmp string) (packed, error) {
	l.log.Info(fmt.Sprintf("downloading and unpacking %s (once)", strings.Join(packages, ", ")))
	if _, err := apt(ctx, tmp, "apt-get", append([]string{"download", "-qq"}, packages...)...); err != nil {
		return packed{}, fmt.Errorf("%w; apt-get update may help", err)
	}
	debs, err := os.ReadDir(tmp)
	if err != nil {
		return packed{}, err
	}
	for _, deb := range debs {
		if err := extractDeb(ctx, filepath.Join(tmp, deb.Name()), tmp); err != nil {
			return packed{}, err
		}
	}
	return findIn(tmp)
}

func apt(ctx context.Context, dir, program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr, cmd.Env = dir, &stderr, append(os.Environ(), "LC_ALL=C")
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

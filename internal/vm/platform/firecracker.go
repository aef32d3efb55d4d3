package platform

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
)

// FirecrackerPaths returns the programs that $SBX_FIRECRACKER lists, else the
// one on PATH, without running any. A directory in the list stands for each
// Firecracker in it, newest first.
func FirecrackerPaths() (paths []string, err error) {
	list := os.Getenv("SBX_FIRECRACKER")
	if list == "" {
		path, err := exec.LookPath("firecracker")
		if err != nil {
			return nil, errors.New("firecracker is not on PATH: install a release from github.com/firecracker-microvm/firecracker, or set SBX_FIRECRACKER")
		}
		return []string{path}, nil
	}
	for _, entry := range filepath.SplitList(list) {
		found := firecrackersIn(entry)
		if path, err := exec.LookPath(entry); err == nil {
			found = []string{path}
		}
		if len(found) == 0 && entry != "" {
			err = errors.Join(err, fmt.Errorf("SBX_FIRECRACKER lists %s, which is not a program or a directory with a firecracker in it", entry))
		}
		paths = append(paths, found...)
	}
	return paths, err
}

// firecrackersIn knows the names in Firecracker's release archives, such as
// firecracker-v1.16.1-x86_64.
func firecrackersIn(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	versions := map[string]release.Version{}
	for _, entry := range entries {
		name := entry.Name()
		version, versioned := release.Parse(strings.TrimPrefix(name, "firecracker-"))
		if name != "firecracker" && (!versioned || !strings.HasPrefix(name, "firecracker-") || strings.HasSuffix(name, ".debug")) {
			continue
		}
		if path, err := filepath.Abs(filepath.Join(dir, name)); err == nil && isProgram(path) {
			paths, versions[path] = append(paths, path), version
		}
	}
	slices.SortStableFunc(paths, func(a, b string) int { return versions[b].Compare(versions[a]) })
	return paths
}

func isProgram(path string) bool {
	_, err := exec.LookPath(path)
	return err == nil
}

// findFirecracker never runs the program on a host that cannot use KVM.
func (p *Profile) findFirecracker(probes string) {
	paths, problems := FirecrackerPaths()
	if p.NoKVM != "" {
		p.Unusable[firecracker.Name] = p.NoKVM
		return
	}
	for _, path := range paths {
		info, err := probe(probes, path, firecracker.Probe)
		if err == nil {
			info.Jailer, err = findJailer(info, os.Geteuid() == 0)
		}
		if err == nil {
			p.VMMs = append(p.VMMs, info)
		}
		problems = errors.Join(problems, err)
	}
	if problems != nil {
		p.Unusable[firecracker.Name] = strings.ReplaceAll(problems.Error(), "\n", "; ")
	}
}

// findJailer returns the jailer for a Firecracker, or "" to run it without.
// Root never goes without one unless it has asked to.
func findJailer(info vmm.Info, root bool) (string, error) {
	setting := os.Getenv("SBX_JAILER")
	switch {
	case strings.EqualFold(setting, "off"), setting == "" && !root:
		return "", nil
	case !root:
		return "", errors.New("SBX_JAILER is set, but the jailer needs root: run as root, or set SBX_JAILER=off")
	}
	// Each release has its own jailer, named as its Firecracker is.
	dir, name := filepath.Split(info.Path)
	beside := dir + "jailer" + strings.TrimPrefix(name, "firecracker")
	if !isProgram(beside) {
		beside = "jailer"
	}
	path, err := exec.LookPath(cmp.Or(setting, beside))
	if err != nil {
		return "", fmt.Errorf("as root Firecracker runs under its jailer (%w): put it beside %s, or set SBX_JAILER to its path or to off", err, info.Path)
	}
	return filepath.Abs(path)
}

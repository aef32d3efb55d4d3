// Package recipe reads template.yaml, the description of a template.
package recipe

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
)

// FileName is the name of the recipe in a template's directory.
const FileName = "template.yaml"

// ErrInvalid is wrapped by every error that a change to the recipe would cure.
var ErrInvalid = errors.New("invalid recipe")

// Defaults, and limits well above real use.
const (
	defaultCPUs   = 1
	defaultMemory = 1 * units.GiB
	defaultDisk   = 8 * units.GiB

	defaultReadyTimeout     = 5 * time.Minute
	defaultWarmupTimeout    = 30 * time.Minute
	defaultOnRestoreTimeout = time.Minute
	defaultCheckTimeout     = 5 * time.Minute

	maxCPUs       = 32 // Firecracker's own limit
	minMemory     = 128 * units.MiB
	maxMemory     = 256 * units.GiB
	minDisk       = 16 * units.MiB
	maxDisk       = 1 * units.TiB
	maxBesideSize = 32 * units.MiB // of a script or a CPU template
)

// Recipe describes a template. Load and Parse fill in every default.
type Recipe struct {
	// Path is the recipe's file, and Text what it holds.
	Path string `json:"path"`
	Text string `json:"-"`
	Name string `json:"name"`

	// From names the image. Else Dockerfile and Context are paths, and Target
	// and Args are as for docker build.
	From       string            `json:"from,omitempty"`
	Dockerfile string            `json:"dockerfile,omitempty"`
	Context    string            `json:"context,omitempty"`
	Target     string            `json:"target,omitempty"`
	Args       map[string]string `json:"args,omitempty"`
	// Base names a template to restore, in place of an image to boot. The machine
	// is then that template's, so CPUs and the sizes are zero.
	Base string `json:"base,omitempty"`
	// FromLine is the line of From, or of Base, in the recipe.
	FromLine int `json:"-"`

	CPUs   int   `json:"cpus"`
	Memory int64 `json:"memory"` // bytes, as are Disk and Shm
	Disk   int64 `json:"disk"`
	Shm    int64 `json:"shm"`
	// CPUTemplate is a static Firecracker template's name, or a custom one's JSON.
	CPUTemplate string `json:"cpuTemplate,omitempty"`
	// CPUModels are the other processors that CPUTemplate suits, as "6/106" or "6/85/7".
	CPUModels []string `json:"cpuModels,omitempty"`
	// NoModules leaves out the kernel's modules that load on demand.
	NoModules bool `json:"noModules,omitempty"`

	// User, Workdir and Env (KEY=VALUE) override the image's.
	User    string   `json:"user,omitempty"`
	Workdir string   `json:"workdir,omitempty"`
	Env     []string `json:"env,omitempty"`

	Network Network `json:"network"`
	// Allow is the egress that the author suggests for sandboxes. It grants nothing.
	Allow []string `json:"allow,omitempty"`

	Start *Command `json:"start,omitempty"`
	// PID1 makes Start the first process of a PID namespace, which commands join.
	PID1      bool     `json:"pid1,omitempty"`
	Ready     *Ready   `json:"ready,omitempty"`
	Warmup    *Command `json:"warmup,omitempty"`
	OnRestore *Command `json:"onRestore,omitempty"`
	Check     *Command `json:"check,omitempty"`

	// Warnings name what is legal but likely a mistake, each with its line.
	Warnings []string `json:"warnings,omitempty"`
}

// Network is what the guest can reach during the build. The zero value is nothing.
type Network struct {
	// Public opens every public address.
	Public bool     `json:"public"`
	Allow  []string `json:"allow,omitempty"`
}

// Dir is the directory that the recipe's relative paths start from.
func (r *Recipe) Dir() string { return filepath.Dir(r.Path) }

// Load reads the recipe at path, which is its file or its directory.
func Load(path string) (*Recipe, error) {
	file, err := find(path)
	if err != nil {
		return nil, invalid(err)
	}
	data, err := yamlfile.Load(file)
	if err != nil {
		return nil, invalid(err)
	}
	return Parse(file, data)
}

// Parse reads a recipe as if data were in the file at path. It reads the
// scripts that the recipe names from beside that file.
func Parse(path string, data []byte) (*Recipe, error) {
	p := parser{Recipe: &Recipe{
		Path:    path,
		CPUs:    defaultCPUs,
		Memory:  defaultMemory,
		Disk:    defaultDisk,
		Network: Network{Public: true},
	}}
	if err := yamlfile.Parse(path, data, p.decode); err != nil {
		return nil, invalid(err)
	}
	p.Text = string(textfile.Normalize(data))
	return p.Recipe, nil
}

func find(path string) (string, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("%s does not exist: name a recipe, or a directory that holds %s", path, FileName)
	case err != nil:
		return "", err
	case !info.IsDir() && strings.EqualFold(info.Name(), "Dockerfile"):
		return "", fmt.Errorf("%s is not a recipe: write a %s beside it that holds \"dockerfile: %s\"", path, FileName, info.Name())
	case !info.IsDir():
		return path, nil
	}
	for _, name := range []string{FileName, "template.yml"} {
		if found := inAnyCase(filepath.Join(path, name)); found != "" {
			return found, nil
		}
	}
	return "", fmt.Errorf("%s holds no %s: write one, or run \"sbxbuild init\" there", path, FileName)
}

// inAnyCase returns path if it exists, else a file whose name differs from it
// only in letter case, else "".
func inAnyCase(path string) string {
	if _, err := os.Stat(path); err == nil {
		return path
	}
	entries, _ := os.ReadDir(filepath.Dir(path))
	for _, entry := range entries {
		if strings.EqualFold(entry.Name(), filepath.Base(path)) {
			return filepath.Join(filepath.Dir(path), entry.Name())
		}
	}
	return ""
}

// invalid makes an error match ErrInvalid, and keeps its text, which starts
// with the file and line as editors expect.
func invalid(err error) error { return errkind.Mark(err, ErrInvalid) }

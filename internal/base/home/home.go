// Package home says where sbxkit keeps its state.
package home

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Dirs are the roots of all state. They may not exist yet.
type Dirs struct {
	// Data holds what cannot be made again: built templates, state volumes, and
	// the records and sockets of sandboxes.
	Data string
	// Cache holds what can be: pulled templates, kernels, layers.
	Cache string
	// Config holds the host's optional configuration file.
	Config string
}

// Find returns the directories under dir, else under $SBX_HOME, else the XDG ones.
func Find(dir string) (Dirs, error) {
	if dir = cmp.Or(dir, os.Getenv("SBX_HOME")); dir != "" {
		abs, err := filepath.Abs(dir)
		if err != nil {
			return Dirs{}, fmt.Errorf("resolving %s: %w", dir, err)
		}
		return Dirs{Data: filepath.Join(abs, "data"), Cache: filepath.Join(abs, "cache"), Config: abs}, nil
	}
	d := Dirs{
		Data:   xdg("XDG_DATA_HOME", ".local/share"),
		Cache:  xdg("XDG_CACHE_HOME", ".cache"),
		Config: xdg("XDG_CONFIG_HOME", ".config"),
	}
	if !filepath.IsAbs(d.Data) || !filepath.IsAbs(d.Cache) || !filepath.IsAbs(d.Config) {
		return Dirs{}, errors.New("HOME is not set: set SBX_HOME to a directory for sbxkit's state")
	}
	return d, nil
}

func xdg(variable, fallback string) string {
	if dir := os.Getenv(variable); filepath.IsAbs(dir) {
		return filepath.Join(dir, "sbxkit")
	}
	return filepath.Join(os.Getenv("HOME"), fallback, "sbxkit")
}

// ConfigFile is the host's optional configuration.
func (d Dirs) ConfigFile() string { return filepath.Join(d.Config, "config.yaml") }

// Store is the directory store behind local references (NAME:TAG).
func (d Dirs) Store() string { return filepath.Join(d.Data, "store") }

// Volumes holds state volumes.
func (d Dirs) Volumes() string { return filepath.Join(d.Data, "volumes") }

// Logs holds build logs and audit logs.
func (d Dirs) Logs() string { return filepath.Join(d.Data, "logs") }

// Templates is the host cache.
func (d Dirs) Templates() string { return filepath.Join(d.Cache, "templates") }

// Sandboxes holds a directory for each running sandbox.
func (d Dirs) Sandboxes() string { return filepath.Join(d.Data, "sandboxes") }

// OldSandboxes is where the first release keeps those directories.
func (d Dirs) OldSandboxes() string { return filepath.Join(d.Cache, "sandboxes") }

// Disks holds running sandboxes' writable disks, by id. They are beside the
// templates, so that a spare one is taken by a rename.
func (d Dirs) Disks() string { return filepath.Join(d.Cache, "disks") }

// Paused holds a directory for each paused sandbox.
func (d Dirs) Paused() string { return filepath.Join(d.Data, "paused") }

// Captures holds the files of forks, snapshots and pauses that are under way.
func (d Dirs) Captures() string { return filepath.Join(d.Data, "captures") }

// Views holds the memory files that forked and resumed sandboxes run on.
func (d Dirs) Views() string { return filepath.Join(d.Data, "views") }

// Projects holds the read-only drives made from project directories.
func (d Dirs) Projects() string { return filepath.Join(d.Cache, "projects") }

// Kernels holds unpacked guest kernels.
func (d Dirs) Kernels() string { return filepath.Join(d.Cache, "kernels") }

// Probes remembers what installed VMMs said of themselves.
func (d Dirs) Probes() string { return filepath.Join(d.Cache, "probes") }

// Builds holds cached steps and root filesystems, and running builds' files.
func (d Dirs) Builds() string { return filepath.Join(d.Cache, "builds") }

// DaemonSocket is where the node daemon listens.
func (d Dirs) DaemonSocket() string { return filepath.Join(d.Cache, "daemon.sock") }

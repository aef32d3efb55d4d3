package snapshotfmt

import (
	"path/filepath"
	"slices"
)

// PageSize is the unit of identity: equal pages are stored once.
const PageSize = 4096

// The names of a template's four plain files.
const (
	FileMemory  = "memory"
	FileVMState = "vmstate"
	FileRootfs  = "rootfs.ext4"
	FileScratch = "scratch.ext4"
)

// FileProject is a fifth file, which only the snapshot of a sandbox that has a
// project mounted has.
const FileProject = "project.ext4"

// The files' numbers in the index. A page that several files hold is counted
// as the first one's.
const (
	rootfsID = iota
	scratchID
	vmstateID
	memoryID
	projectID
	fileCount
)

var fileNames = [fileCount]string{FileRootfs, FileScratch, FileVMState, FileMemory, FileProject}

// FileNames lists the four files.
func FileNames() []string { return slices.Clone(fileNames[:projectID]) }

// FileNames lists the template's files: the four, and FileProject if it has one.
func (c *Config) FileNames() []string {
	if c.hasProject() {
		return slices.Clone(fileNames[:])
	}
	return FileNames()
}

func (c *Config) hasProject() bool { return c != nil && c.FormatVersion == versionWithProject }

// fileID returns a file's number, or -1.
func fileID(name string) int { return slices.Index(fileNames[:], name) }

// Bundle is a template as a VMM takes it: a config and the paths of four plain
// files. Restoring it never changes them.
type Bundle struct {
	Config  *Config `json:"config"`
	Memory  string  `json:"memory"`
	VMState string  `json:"vmstate"`
	Rootfs  string  `json:"rootfs"`
	Scratch string  `json:"scratch"`
	// Project, unless it is empty, is a drive that the guest has mounted.
	Project string `json:"project,omitempty"`
}

// BundleIn returns the bundle whose files are in dir, under their usual names.
func BundleIn(dir string, config *Config) *Bundle {
	b := &Bundle{
		Config:  config,
		Memory:  filepath.Join(dir, FileMemory),
		VMState: filepath.Join(dir, FileVMState),
		Rootfs:  filepath.Join(dir, FileRootfs),
		Scratch: filepath.Join(dir, FileScratch),
	}
	if config.hasProject() {
		b.Project = filepath.Join(dir, FileProject)
	}
	return b
}

// Path returns the path of the file with the given name, or "" if there is none.
func (b *Bundle) Path(name string) string {
	switch name {
	case FileMemory:
		return b.Memory
	case FileVMState:
		return b.VMState
	case FileRootfs:
		return b.Rootfs
	case FileScratch:
		return b.Scratch
	case FileProject:
		return b.Project
	}
	return ""
}

// Extent is a run of pages in one of the files.
type Extent struct {
	File  string `json:"file"`
	Page  int64  `json:"page"`
	Count int64  `json:"count"`
}

// HotSet lists the pages that a restore and the template's check touch, in
// order of first use.
type HotSet []Extent

// With appends one page, as append does.
func (h HotSet) With(file string, page int64) HotSet {
	if n := len(h) - 1; n >= 0 && h[n].File == file && h[n].Page+h[n].Count == page {
		h[n].Count++
		return h
	}
	return append(h, Extent{file, page, 1})
}

// urgentPages bounds the urgent part of a snapshot's hot set.
const urgentPages = 32 << 20 / PageSize

// Urgent is the part of a template's hot set that a start should wait for. That
// is all of it, but for the snapshot of a sandbox, which may have touched gigabytes.
func (h HotSet) Urgent(c *Config) HotSet {
	var pages int64
	for i, e := range h {
		if pages += e.Count; pages > urgentPages && c.Sandbox != nil {
			return h[:i]
		}
	}
	return h
}

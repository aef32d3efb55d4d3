package snapshotfmt

// PageSize is the unit of identity: equal pages are stored once.
const PageSize = 4096

// The names of a template's four plain files.
const (
	FileMemory  = "memory"
	FileVMState = "vmstate"
	FileRootfs  = "rootfs.ext4"
	FileScratch = "scratch.ext4"
)

// Bundle is a template as a VMM takes it: a config and the paths of four plain
// files. Restoring it never changes them.
type Bundle struct {
	Config  *Config `json:"config"`
	Memory  string  `json:"memory"`
	VMState string  `json:"vmstate"`
	Rootfs  string  `json:"rootfs"`
	Scratch string  `json:"scratch"`
}

// Extent is a run of pages in one of the four files.
type Extent struct {
	File  string `json:"file"`
	Page  int64  `json:"page"`
	Count int64  `json:"count"`
}

// HotSet lists the pages that a restore and the template's check touch, in
// order of first use.
type HotSet []Extent

package sandbox

import (
	"io/fs"
	"time"
)

// Access says for whom an operation on a path is done. A relative path starts at
// the sandbox's working directory, and ~ stands for the user's home.
type Access struct {
	// User (USER[:GROUP]) owns what is made. The default is the sandbox's.
	User string
	// Restricted allows only what User may do. Otherwise the rights are root's.
	Restricted bool
}

// FileType is a kind of file.
type FileType string

// The kinds of file.
const (
	TypeFile    FileType = "file"
	TypeDir     FileType = "dir"
	TypeSymlink FileType = "symlink"
	TypeDevice  FileType = "device"
	TypePipe    FileType = "pipe"
	TypeSocket  FileType = "socket"
)

// FileInfo describes a file in a sandbox, and not what it links to. All of it is
// the guest's word.
type FileInfo struct {
	Path string   `json:"path"` // absolute
	Type FileType `json:"type"`
	// Mode is as chmod takes it, with the setuid, setgid and sticky bits.
	Mode    uint32    `json:"mode"`
	Size    int64     `json:"size"`
	ModTime time.Time `json:"modTime"`
	UID     uint32    `json:"uid"`
	GID     uint32    `json:"gid"`
	// Owner and Group are names, or else the numbers as text.
	Owner string `json:"owner"`
	Group string `json:"group"`
	// Link is a symlink's text. Unless it dangles, Target is the path to which it
	// leads in the end, and TargetType and TargetMode are that file's.
	Link       string   `json:"link,omitempty"`
	Target     string   `json:"target,omitempty"`
	TargetType FileType `json:"targetType,omitempty"`
	TargetMode uint32   `json:"targetMode,omitempty"`
	// Xattrs are the extended attributes whose names start with "user.".
	Xattrs map[string]string `json:"xattrs,omitempty"`
}

// ReadOptions choose part of a file. A zero Length reads to its end.
type ReadOptions struct {
	Access
	Offset, Length int64
}

// WriteOptions adjust a write.
type WriteOptions struct {
	Access
	// Perm, if not zero, is given to the file. Otherwise a new one has 0644.
	Perm fs.FileMode
	// Append writes after the file's content, and not in its place.
	Append bool
	// Chown gives the file to the user even if it exists.
	Chown bool
	// DropXattrs, if set, removes the attributes whose names start with it. Then
	// Xattrs are set. All these names start with "user.".
	DropXattrs string
	Xattrs     map[string]string
}

// WatchOptions adjust a watch.
type WatchOptions struct {
	Access
	// Recursive watches every directory below too, also those that are made later.
	Recursive bool
	// WithInfo fills in each event's Info.
	WithInfo bool
}

// Watcher yields the changes in a directory. Sync and Close may be called while Next waits.
type Watcher interface {
	// Next waits for an event. It returns io.EOF after the directory itself is
	// removed or renamed, and another error if events were lost.
	Next() (FileEvent, error)
	// Sync asks for an event OpSync, which comes after those of every change so far.
	Sync() error
	Close() error
}

// FileOp is what happened to a watched file.
type FileOp string

// The events. A file that is renamed has OpRename under its old name, and OpCreate
// under its new one. OpChmod is any change of mode, owner, time or attributes.
const (
	OpCreate FileOp = "create"
	OpWrite  FileOp = "write"
	OpRemove FileOp = "remove"
	OpRename FileOp = "rename"
	OpChmod  FileOp = "chmod"
	OpSync   FileOp = "sync"
)

// FileEvent is one change.
type FileEvent struct {
	Op FileOp `json:"op"`
	// Path is relative to the watched directory.
	Path string `json:"path,omitempty"`
	// Info is the file as it was a moment later, if it was asked for and the file was there.
	Info *FileInfo `json:"info,omitempty"`
}

package wire

// Paths with a fixed meaning in every guest.
const (
	// SecretsDir is on tmpfs, except in a build step.
	SecretsDir = "/run/secrets"
	ProjectDir = "/project"
	StateDir   = "/state"
)

// Prepare changes the guest's files in one round trip, in the order of its fields.
type Prepare struct {
	Mounts []Mount
	Files  []File
	Remove []string
	// Sync then writes every drive's changes out. An agent that knows OpHold knows it.
	Sync bool
}

func (p *Prepare) fields(c *codec) {
	list(c, &p.Mounts, nested)
	list(c, &p.Files, nested)
	list(c, &p.Remove, text)
	flag(c, &p.Sync)
}

// Mount shows something at Target: part of a drive if Device is set, else Data
// as one file in memory if File is set, else an empty tmpfs. A mount point that
// had to be made is left out of an exported layer.
type Mount struct {
	Target string
	// Device is an ext4 drive, and Source a file or directory in it (default:
	// its root). In a writable drive, a missing Source is made as a directory.
	Device, Source string
	ReadOnly       bool
	// Overlay puts a throwaway writable layer over a drive, which is only read.
	Overlay bool
	File    bool
	Data    []byte
	// Size bounds a tmpfs.
	Size int64
	// UID, GID and Mode are given to a file, a tmpfs, or a writable drive's
	// Source. A zero Mode keeps the default.
	UID, GID, Mode uint32
	// Seed is a path in the guest, of which a missing Source is made as a copy.
	Seed string
	// Socket shows a listening socket, whose connections OpAccept takes.
	Socket bool
}

func (m *Mount) fields(c *codec) {
	text(c, &m.Target)
	text(c, &m.Device)
	text(c, &m.Source)
	flag(c, &m.ReadOnly)
	flag(c, &m.Overlay)
	flag(c, &m.File)
	text(c, &m.Data)
	number(c, &m.Size)
	number(c, &m.UID)
	number(c, &m.GID)
	number(c, &m.Mode)
	text(c, &m.Seed)
	flag(c, &m.Socket)
}

// File is a small file that is replaced atomically. Missing parents are made.
type File struct {
	Path           string
	Data           []byte
	UID, GID, Mode uint32
}

func (f *File) fields(c *codec) {
	text(c, &f.Path)
	text(c, &f.Data)
	number(c, &f.UID)
	number(c, &f.GID)
	number(c, &f.Mode)
}

// Scope says what an Export covers.
type Scope uint8

// The scopes.
const (
	// ScopeTree is Path and all below it, named from Path's last element.
	ScopeTree Scope = iota
	// ScopeContent is the one regular file that Path leads to.
	ScopeContent
	// ScopeRoot is the root filesystem without what is mounted on it.
	ScopeRoot
	// ScopeChanges is what was written to the overlay at Path.
	ScopeChanges
	// ScopeLayer ends every process, undoes Prepare's mounts, and then is what
	// was written to the root.
	ScopeLayer
)

// Export asks for entries, parents first.
type Export struct {
	Scope Scope
	Path  string
	// NoData leaves out the contents of files.
	NoData bool
}

func (e *Export) fields(c *codec) {
	number(c, &e.Scope)
	text(c, &e.Path)
	flag(c, &e.NoData)
}

// Import unpacks entries as cp does: inside Path if that is a directory, and
// otherwise with the first entry renamed to Path. They belong to User.
type Import struct{ Path, User string }

func (i *Import) fields(c *codec) {
	text(c, &i.Path)
	text(c, &i.User)
}

// Change says how an entry differs from the layer below.
type Change uint8

// The changes. Outside an overlay every entry is Added.
const (
	Added Change = iota
	Modified
	Deleted
)

// Entry is one file of a tree. It stands in for a tar header, since archive/tar
// would make the agent link dynamically.
type Entry struct {
	Path   string // relative
	Change Change
	Mode   uint32 // st_mode, with the type
	// Link is a symlink's target, or with HardLink the Path of an earlier entry.
	Link         string
	HardLink     bool
	UID, GID     uint32
	Size         int64 // of a regular file that is not a HardLink
	ModTime      int64 // Unix seconds
	Major, Minor uint32
	Xattrs       []Xattr
}

func (e *Entry) fields(c *codec) {
	text(c, &e.Path)
	number(c, &e.Change)
	number(c, &e.Mode)
	text(c, &e.Link)
	flag(c, &e.HardLink)
	number(c, &e.UID)
	number(c, &e.GID)
	number(c, &e.Size)
	number(c, &e.ModTime)
	number(c, &e.Major)
	number(c, &e.Minor)
	list(c, &e.Xattrs, nested)
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

func (x *Xattr) fields(c *codec) {
	text(c, &x.Name)
	text(c, &x.Value)
}

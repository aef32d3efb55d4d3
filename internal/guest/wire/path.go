package wire

// PathRequest is the argument of each operation on one path.
type PathRequest struct {
	// Path is absolute, or starts with ~ for User's home.
	Path string
	// User owns what is made. With Restricted, the operation has only that user's
	// permissions, and otherwise root's.
	User       string
	Restricted bool

	// To is a move's destination, in the form of Path.
	To string
	// Depth is how many levels a list has.
	Depth int
	// Recursive is for a removal and a watch.
	Recursive bool
	// WithInfo adds to each event of a watch what the file is now.
	WithInfo bool
	// Offset and Length bound a read. A zero Length reads to the end.
	Offset, Length int64
	// Mode, unless it is zero, is given to a new directory or a written file.
	Mode uint32
	// Append writes after a file's content, and not in its place. Chown gives an
	// existing file to User too.
	Append, Chown bool
	// A write removes the attributes whose names start with DropXattrs, unless
	// that is empty, and sets Xattrs.
	DropXattrs string
	Xattrs     []Xattr
}

func (r *PathRequest) fields(c *codec) {
	text(c, &r.Path)
	text(c, &r.User)
	flag(c, &r.Restricted)
	text(c, &r.To)
	number(c, &r.Depth)
	flag(c, &r.Recursive)
	flag(c, &r.WithInfo)
	number(c, &r.Offset)
	number(c, &r.Length)
	number(c, &r.Mode)
	flag(c, &r.Append)
	flag(c, &r.Chown)
	text(c, &r.DropXattrs)
	list(c, &r.Xattrs, nested)
}

// UserXattrs starts the names of the attributes that a FileInfo and a write carry.
const UserXattrs = "user."

// FileInfo describes a file, and not what it links to.
type FileInfo struct {
	Path     string // absolute
	Mode     uint32 // st_mode, with the type
	Size     int64
	ModTime  int64 // Unix nanoseconds
	UID, GID uint32
	// Owner and Group are names, or else the numbers as text.
	Owner, Group string
	// Link is a symlink's text. Unless it dangles, Target is the path to which it
	// leads in the end, and TargetMode that file's Mode.
	Link, Target string
	TargetMode   uint32
	Xattrs       []Xattr
}

func (f *FileInfo) fields(c *codec) {
	text(c, &f.Path)
	number(c, &f.Mode)
	number(c, &f.Size)
	number(c, &f.ModTime)
	number(c, &f.UID)
	number(c, &f.GID)
	text(c, &f.Owner)
	text(c, &f.Group)
	text(c, &f.Link)
	text(c, &f.Target)
	number(c, &f.TargetMode)
	list(c, &f.Xattrs, nested)
}

// EventOp is what happened to a watched file.
type EventOp uint8

// The events. A file that is renamed is Renamed under its old name, and Created
// under its new one.
const (
	Created EventOp = iota + 1
	Written
	Removed
	Renamed
	Chmodded // any change of mode, owner, time or attributes
	// Synced answers the host's KindAck, after all that happened before that.
	Synced
)

// Event is a change below a watched directory.
type Event struct {
	Op   EventOp
	Path string   // relative to the directory
	Info FileInfo // zero unless it was asked for, and the file is there
}

func (e *Event) fields(c *codec) {
	number(c, &e.Op)
	text(c, &e.Path)
	nested(c, &e.Info)
}

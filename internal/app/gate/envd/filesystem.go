package envd

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/sandbox"
)

func (s *server) addFilesystemRoutes() {
	const prefix = "/filesystem.Filesystem/"
	unary(s, prefix+"Stat", stat)
	unary(s, prefix+"MakeDir", makeDir)
	unary(s, prefix+"Move", move)
	unary(s, prefix+"ListDir", listDir)
	unary(s, prefix+"Remove", remove)
	streaming(s, prefix+"WatchDir", watchMessage{Keepalive: &empty{}}, watchDir)
	unary(s, prefix+"CreateWatcher", s.watchers.create)
	unary(s, prefix+"GetWatcherEvents", s.watchers.poll)
	unary(s, prefix+"RemoveWatcher", s.watchers.remove)
}

// metadataPrefix begins the extended attributes that hold a file's metadata.
const metadataPrefix = "user.e2b."

type entry struct {
	Name        string            `json:"name"`
	Path        string            `json:"path"`
	Type        string            `json:"type,omitempty"`
	Size        int64             `json:"size,string"`
	Mode        uint32            `json:"mode"`
	Permissions string            `json:"permissions"`
	Owner       string            `json:"owner"`
	Group       string            `json:"group"`
	Modified    time.Time         `json:"modifiedTime"`
	Target      string            `json:"symlinkTarget,omitempty"`
	Metadata    map[string]string `json:"metadata,omitempty"`
}

var (
	typeBits = map[sandbox.FileType]fs.FileMode{
		sandbox.TypeDir: fs.ModeDir, sandbox.TypeSymlink: fs.ModeSymlink, sandbox.TypeDevice: fs.ModeDevice,
		sandbox.TypePipe: fs.ModeNamedPipe, sandbox.TypeSocket: fs.ModeSocket,
	}
	typeNames = map[sandbox.FileType]string{sandbox.TypeDir: "FILE_TYPE_DIRECTORY", sandbox.TypeSymlink: "FILE_TYPE_SYMLINK"}
	// lastTime is the latest that JSON and protobuf can write.
	lastTime = time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
)

// entryOf gives a symlink the type and mode of what it leads to.
func entryOf(f sandbox.FileInfo) *entry {
	e := &entry{
		Name: path.Base(f.Path), Path: f.Path, Type: cmp.Or(typeNames[cmp.Or(f.TargetType, f.Type)], "FILE_TYPE_FILE"),
		Size: f.Size, Mode: cmp.Or(f.TargetMode, f.Mode) & 0o777, Permissions: (typeBits[f.Type] | fs.FileMode(f.Mode).Perm()).String(),
		Owner: f.Owner, Group: f.Group, Modified: f.ModTime.UTC(), Target: cmp.Or(f.Target, f.Link), Metadata: metadataOf(f),
	}
	if e.Modified.After(lastTime) || e.Modified.Year() < 1 {
		e.Modified = lastTime
	}
	return e
}

func metadataOf(f sandbox.FileInfo) map[string]string {
	metadata := map[string]string{}
	for name, value := range f.Xattrs {
		if key, ok := strings.CutPrefix(name, metadataPrefix); ok {
			metadata[key] = value
		}
	}
	return metadata
}

// maxGathered bounds what an upload or a poll holds of its guest's descriptions of files.
const maxGathered = 16 << 20

// weight is about the memory that a description takes.
func weight(f sandbox.FileInfo) int {
	size := len(f.Path) + len(f.Owner) + len(f.Group) + len(f.Link) + len(f.Target)
	for name, value := range f.Xattrs {
		size += len(name) + len(value) + 64
	}
	return size
}

type pathRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`
}

type entryResponse struct {
	Entry *entry `json:"entry"`
}

func respond(f sandbox.FileInfo, err error) (entryResponse, error) {
	return entryResponse{entryOf(f)}, err
}

func stat(ctx context.Context, v *visit, in *pathRequest) (entryResponse, error) {
	return respond(v.Guest.Stat(ctx, fromHome(in.Path), v.as))
}

func makeDir(ctx context.Context, v *visit, in *pathRequest) (entryResponse, error) {
	made, err := v.Guest.Mkdir(ctx, fromHome(in.Path), 0, v.as)
	if errors.Is(err, fs.ErrExist) { // which an SDK takes to mean that the directory is there
		if f, err := v.Guest.Stat(ctx, fromHome(in.Path), v.as); err == nil && cmp.Or(f.TargetType, f.Type) != sandbox.TypeDir {
			return entryResponse{}, invalidf("%s exists, and is not a directory", f.Path)
		}
	}
	return respond(made, err)
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func move(ctx context.Context, v *visit, in *moveRequest) (entryResponse, error) {
	if in.Source == "" || in.Destination == "" {
		return entryResponse{}, invalidf("a move needs a source and a destination")
	}
	return respond(v.Guest.Move(ctx, fromHome(in.Source), fromHome(in.Destination), v.as))
}

func listDir(ctx context.Context, v *visit, in *pathRequest) (map[string][]*entry, error) {
	files, err := v.Guest.List(ctx, fromHome(in.Path), int(min(max(in.Depth, 1), 4096)), v.as)
	entries := make([]*entry, len(files))
	for i, f := range files {
		entries[i] = entryOf(f)
	}
	return map[string][]*entry{"entries": entries}, err
}

func remove(ctx context.Context, v *visit, in *pathRequest) (empty, error) {
	if in.Path == "" {
		return empty{}, invalidf("the path to remove is empty")
	}
	return empty{}, v.Guest.Remove(ctx, fromHome(in.Path), true, v.as)
}

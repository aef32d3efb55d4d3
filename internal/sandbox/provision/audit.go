package provision

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"

	"github.com/sbxkit/sbxkit/internal/base/flock"
)

// maxAuditLog is the size at which the default log replaces its one predecessor.
const maxAuditLog = 64 << 20

// auditLog appends to a file that sandboxes share. It opens the file for each
// line, so that a sandbox with no traffic touches none and rotation just works.
type auditLog struct {
	path   string
	rotate bool
}

func (r *Resources) auditLog() auditLog {
	path := r.options.AuditLog
	return auditLog{cmp.Or(path, filepath.Join(r.Dirs.Logs(), "audit.jsonl")), path == ""}
}

func (a auditLog) Write(line []byte) (int, error) {
	if err := os.MkdirAll(filepath.Dir(a.path), 0o700); err != nil {
		return 0, err
	}
	f, err := os.OpenFile(a.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	n, err := f.Write(line)
	if info, e := f.Stat(); a.rotate && e == nil && info.Size() > maxAuditLog && flock.Lock(f, flock.Exclusive) == nil {
		// Another sandbox may have rotated it while this one waited.
		if current, e := os.Stat(a.path); e == nil && os.SameFile(info, current) {
			err = errors.Join(err, os.Rename(a.path, a.path+".1"))
		}
	}
	return n, errors.Join(err, f.Close())
}

package sandbox

import "time"

// MaxForks is the most sandboxes that one fork makes.
const MaxForks = 100

// SnapshotOptions say where a sandbox is stored, as a template.
type SnapshotOptions struct {
	// Tag is a NAME:TAG on this host, and Push a reference in any store. A snapshot
	// with neither is called sandbox-ID:latest; a pause with neither stores nothing.
	Tag  string `json:"tag,omitempty"`
	Push string `json:"push,omitempty"`
	// SignKey is the path of a private key. Its password is in $SBX_KEY_PASSWORD.
	SignKey string `json:"signKey,omitempty"`
	// IncludeSecrets stores a sandbox that kept a copy of a secret, and
	// IncludeProject pushes one that has a project. Both are otherwise ErrRefused.
	IncludeSecrets bool `json:"includeSecrets,omitempty"`
	IncludeProject bool `json:"includeProject,omitempty"`
}

// Snapshot describes a snapshot or a pause. Sizes are in bytes.
type Snapshot struct {
	ID string `json:"id"`
	// Ref is where it was pushed, or else its tag. It is empty if nothing was stored.
	Ref    string `json:"ref,omitempty"`
	Digest string `json:"digest,omitempty"`
	// Changed is the memory that differs from the template's.
	Changed int64 `json:"changed"`
	// Stored is what it adds to its template and to the sandbox's last snapshot.
	// Uploaded also counts what the store lacked of those.
	Stored   int64 `json:"stored"`
	Uploaded int64 `json:"uploaded"`
	// Stopped is how long the guest stood still while its state was copied.
	Stopped time.Duration `json:"stoppedNanos"`
}

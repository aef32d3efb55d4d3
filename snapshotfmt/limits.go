package snapshotfmt

import "fmt"

// Limits that those who fetch manifests need to know.
const (
	// MaxManifestSize is what registries accept.
	MaxManifestSize = 4 << 20
	// MaxLayers is well under ECR's 500.
	MaxLayers = 256
)

// The other limits. All hold on writing as on reading, and docs/format.md
// lists them.
const (
	maxConfigSize       = 1 << 20
	maxIndexSize        = 128 << 20 // stored or decoded
	maxInventorySize    = 256 << 20 // decoded; stored, as the index
	maxInventoryEntries = 1 << 21
	maxMemorySize       = 1 << 40
	maxFileSize         = 1 << 43
	maxDataPages        = 1 << 25 // non-zero pages in all four files: 128 GiB
	maxSlots            = 1 << 25
	maxFrames           = 1 << 20
	maxExtents          = 1 << 23 // in all four files
	maxHotExtents       = 1 << 21
	maxFramePages       = 256
	maxFrameSize        = maxFramePages*PageSize + 1024 // stored
	maxPacks            = (MaxLayers - 2) / 2           // each has a layer of page hashes too
)

func checkLimit[N int | int64 | uint64](what string, n, limit N) error {
	if n > limit {
		return fmt.Errorf("%w: %s is %d, and the limit is %d", ErrLimit, what, n, limit)
	}
	return nil
}

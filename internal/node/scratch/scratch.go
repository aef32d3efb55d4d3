// Package scratch gives each clone its own copy of a template's writable disk,
// in a time that does not depend on what the warm-up wrote to it.
package scratch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
)

// Below this many bytes, a copy takes about a millisecond.
const small = 1 << 20

// Two spares cover a start that comes while the next is being copied.
var spares = [...]string{"spare-0", "spare-1"}

// Take makes dst a private copy of template: a spare from spareDir if there is
// one, else a reflink, else a copy. spareDir may be empty.
func Take(spareDir, template, dst string) error {
	if spareDir != "" {
		for _, name := range spares {
			if os.Rename(filepath.Join(spareDir, name), dst) == nil {
				return nil
			}
		}
	}
	if err := sparse.Copy(dst, template); err != nil {
		return fmt.Errorf("copying the sandbox's disk: %w", err)
	}
	return nil
}

// Refill makes the spares that spareDir lacks, unless Take is quick without them.
// They only save time, so they never make a disk low: running guests need that room.
func Refill(spareDir, template string) error {
	var st unix.Stat_t
	if spareDir == "" || unix.Stat(template, &st) != nil || st.Blocks*512 < small {
		return nil // Take reports a missing template
	}
	if err := os.Mkdir(spareDir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	dir, err := flock.Open(spareDir, flock.Exclusive)
	if err != nil {
		return err
	}
	defer dir.Close()
	partial := filepath.Join(spareDir, "partial")
	defer os.Remove(partial)
	if sparse.Clone(partial, template) == nil {
		return nil
	}
	for _, name := range spares {
		spare := filepath.Join(spareDir, name)
		if _, err := os.Stat(spare); err == nil {
			continue
		}
		if _, free, ok := diskspace.Measure(spareDir); ok && free-st.Blocks*512 < diskspace.Low {
			return nil
		}
		if err := copyDurably(partial, template); err != nil {
			return fmt.Errorf("making a spare disk: %w", err)
		}
		if err := os.Rename(partial, spare); err != nil {
			return err
		}
	}
	return nil
}

// copyDurably flushes the copy, or a power cut could leave a spare full of zeros.
func copyDurably(dst, src string) error {
	if err := sparse.Copy(dst, src); err != nil {
		return err
	}
	return atomicfile.Flush(dst)
}

package publish

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrSecret means that a snapshot would hold a secret's value.
var ErrSecret = errors.New("the sandbox holds a secret")

// Search looks for secrets in a bundle's config and in those of its files that
// have a path, but for the rootfs. Of the memory it reads only the given ranges,
// unless they are nil. It returns a *redact.LeakError, and where it was looking.
func Search(secrets *redact.Set, b *snapshotfmt.Bundle, memory []sparse.Range) (where string, err error) {
	// Not as JSON, which would escape some of a secret's characters.
	c := b.Config
	if err := secrets.Scan(strings.NewReader(fmt.Sprint(*c, c.Start, c.OnRestore, c.Check, c.Sandbox, c.Process.HealthCheck))); err != nil {
		return "the recipe or the image's settings", err
	}
	search := secrets.Pages()
	for _, file := range [][2]string{
		{"the guest's disk", b.Scratch}, {"the guest's memory", b.Memory}, {"the device state", b.VMState}, {"the project", b.Project},
	} {
		switch path := file[1]; {
		case path == "":
		case path == b.Memory && memory != nil:
			err = searchRanges(search, path, memory)
		default:
			err = search.ScanFile(path)
		}
		if err != nil {
			return file[0], err
		}
	}
	return "", nil
}

func searchRanges(search *redact.PageSearch, path string, ranges []sparse.Range) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return search.Scan(f, ranges)
}

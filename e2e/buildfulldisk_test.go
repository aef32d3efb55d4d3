package e2e

import (
	"regexp"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
)

// buildOnSmallDisk builds with $SBX_HOME on a disk of so many MiB. It reports
// whether the build fitted, and fails the test unless one that did not says why.
func buildOnSmallDisk(t *testing.T, mib int64, recipe string) (fitted bool) {
	disk, n := storetest.NewDisk(t, mib<<20), newNode(t)
	if !disk.Small {
		t.Skip("no tmpfs can be mounted here")
	}
	var err error
	n.home = disk.Dir
	n.dirs, err = home.Find(n.home)
	fatal.If(t, err)
	r := n.try("sbxbuild", buildArgs(recipe, "--verify")...)
	if r.code != 0 {
		t.Logf("on %d MiB: %s", mib, r.stderr[max(0, len(r.stderr)-600):])
		if !regexp.MustCompile(`the disk (that holds|of) ` + regexp.QuoteMeta(disk.Dir)).MatchString(r.stderr) {
			t.Errorf("on %d MiB, the error does not name the disk", mib)
		}
		assertEqual(t, "status", r.code, cli.ExitFailure)
	}
	n.assertNoBuilds()
	return r.code == 0
}

func TestABuildNamesAFullDisk(t *testing.T) {
	skipInLab(t, "it costs two boots, and the faults do not depend on the VMM")
	t.Parallel()
	image := busyboxImage(t)
	if buildOnSmallDisk(t, 48, smallRecipe(t, image, "", nil)) {
		t.Error("the guest's memory fitted")
	}
	if buildOnSmallDisk(t, 160, writeTree(t, map[string]string{"template.yaml": "from: " + image + "\nmemory: 192MiB\ndisk: 256MiB\ncheck: dd if=/dev/zero of=big bs=1M count=200 conv=fsync"})) {
		t.Error("the rehearsal fitted")
	}
}

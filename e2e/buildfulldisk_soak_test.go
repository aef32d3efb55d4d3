//go:build soak

package e2e

import "testing"

func TestSoakABuildNamesAFullDiskAtEveryStage(t *testing.T) {
	skipInLab(t, "the faults do not depend on the VMM")
	recipe := writeTree(t, map[string]string{
		"template.yaml": "name: demo\ndockerfile: Dockerfile\nmemory: 192MiB\ndisk: 128MiB\n" +
			"warmup: head -c 30000000 /dev/urandom > warm; sync\ncheck: head -c 30000000 /dev/urandom > checked; sync\n",
		"Dockerfile": "FROM " + busyboxImage(t) + "\nRUN head -c 10000000 /dev/urandom > built\nRUN cp built copied",
	})
	for mib := int64(1); !buildOnSmallDisk(t, mib, recipe); mib += 65 {
		if mib > 1000 {
			t.Fatal("the build never fitted")
		}
	}
}

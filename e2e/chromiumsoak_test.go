//go:build soak

package e2e

import "testing"

func TestSoakChromiumClonesLoadAPage(t *testing.T) {
	ref := chromiumRef(t)
	loadInClones(newNode(t), ref, pageServer(t), 50)
}

package redact_test

import (
	"fmt"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/redact"
)

func TestRenewalsOfOneSecretNeverUnmaskAnother(t *testing.T) {
	var h redact.History
	h.Add("lasting", []byte("first line\nlast\n"))
	for i := range 1000 {
		h.Add("renewed", fmt.Appendf(nil, "token-%04d", i))
	}
	if got := h.Set().MaskString("first line\r\nlast token-0999 token-0800"); got != "***\r\n*** *** ***" {
		t.Errorf("got %q", got)
	}
}

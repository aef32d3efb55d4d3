package recipe

import (
	"fmt"
	"regexp"
	"strings"
)

// parseCPUModel takes x86's FAMILY/MODEL or arm64's part number, and perhaps a stepping.
func parseCPUModel(s string) (string, error) {
	model := strings.ToLower(strings.TrimSpace(s))
	if ok, _ := regexp.MatchString(`^(\d+/\d+(/\d+)?|0x[0-9a-f]+(/r[0-9a-f]+p\d+)?)$`, model); !ok {
		return "", fmt.Errorf("%.80q is not a CPU model: write it as `sbxpull doctor` does, like 6/106 or 6/85/7", s)
	}
	return model, nil
}

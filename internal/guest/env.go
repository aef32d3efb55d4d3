package guest

import (
	"fmt"
	"strings"
)

// CheckEnv reports the first variable that is not KEY=VALUE.
func CheckEnv(env []string) error {
	for i, pair := range env {
		// The text is not quoted, since it may be a secret.
		if key, _, ok := strings.Cut(pair, "="); !ok || key == "" || strings.Contains(pair, "\x00") {
			return fmt.Errorf("variable %d of the environment is not KEY=VALUE", i+1)
		}
	}
	return nil
}

package tenant

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

func TestKeys(t *testing.T) {
	keys := Keys{t.TempDir() + "/keys"}
	key, _ := keys.Add("Team", DefaultLimits)
	first, err := keys.Authenticate(key)
	if err != nil {
		t.Fatal(err)
	}
	if kept, _ := os.ReadFile(keys.path(first.ID)); strings.Contains(string(kept), key[4:]) {
		t.Error("the key itself is kept")
	}
	for name, want := range map[string]error{"team": errkind.ErrConflict, "../x": errkind.ErrInvalid, "": errkind.ErrInvalid} {
		if _, err := keys.Add(name, DefaultLimits); !errors.Is(err, want) {
			t.Errorf("adding %q: got %v, want %v", name, err, want)
		}
	}
	if err := keys.SetLimits("team", func(l *Limits) { l.Rate = -1 }); !errors.Is(err, errkind.ErrInvalid) {
		t.Errorf("a negative limit: got %v", err)
	}
	if err := keys.Remove("team"); err != nil {
		t.Fatal(err)
	}
	next, _ := keys.Add("Team", DefaultLimits)
	second, _ := keys.Authenticate(next)
	if _, err := keys.Authenticate(key); !errors.Is(err, ErrUnknown) || second.ID == first.ID {
		t.Errorf("a new key of an old name: the old one gives %v, and the IDs are %s and %s", err, first.ID, second.ID)
	}
}

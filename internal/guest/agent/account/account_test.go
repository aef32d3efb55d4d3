package account

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func TestResolveAccount(t *testing.T) {
	const passwd = "# users\r\nroot:x:0:0::/root:/bin/sh\r\nbroken\r\napp:x:70001:100::/srv:/bin/sh\r\n"
	const groups = "users:x:100:app\r\naudio:x:29:other,app\r\nvideo:x:44:apple\r\n"
	app := wire.Account{UID: 70001, GID: 100, Groups: []uint32{100, 29}, Home: "/srv"}
	for spec, want := range map[string]wire.Account{
		"":          {Groups: []uint32{0}, Home: "/root"},
		"app":       app,
		"70001":     app,
		"app:video": {UID: 70001, GID: 44, Groups: []uint32{44}, Home: "/srv"},
		"5":         {UID: 5, Groups: []uint32{0}, Home: "/"},
		"5:6":       {UID: 5, GID: 6, Groups: []uint32{6}, Home: "/"},
	} {
		if got, err := resolveAccount(spec, passwd, groups); err != nil || !cmp.Equal(got, want) {
			t.Errorf("%q: got %+v, %v; want %+v", spec, got, err, want)
		}
	}
	if got, err := resolveAccount("root:root", "", ""); err != nil || got.UID != 0 {
		t.Errorf("root in an image with no /etc: %+v, %v", got, err)
	}
	for spec, want := range map[string]string{"ghost": "/etc/passwd", "app:ghost": "/etc/group", "-1": "/etc/passwd"} {
		if _, err := resolveAccount(spec, passwd, groups); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want a word on %s", spec, err, want)
		}
	}
}

func FuzzAccount(f *testing.F) {
	f.Add("app", "app:x:1000:100::/srv:/bin/sh\n", "audio:x:29:other,app\n")
	f.Fuzz(func(t *testing.T, spec, passwd, groups string) {
		account, err := resolveAccount(spec, passwd, groups)
		if err == nil && (account.Groups[0] != account.GID || slices.Contains(account.Groups[1:], account.GID)) {
			t.Errorf("got %+v", account)
		}
	})
}

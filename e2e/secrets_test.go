package e2e

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func TestSecretsAreRenewedAndExpire(t *testing.T) {
	const value = "pl4nted-s3cret"
	n, ref := newNode(t), busybox.ref(t)
	// The vault counts its calls, and fails once it is sealed.
	vault := writeTree(t, map[string]string{"vault": "#!/bin/sh\ncd \"$(dirname \"$0\")\"; [ ! -e sealed ] || { echo $PLANTED >&2; exit 1; }\necho >> calls; echo $PLANTED $(wc -l < calls)\n"})
	n.env = []string{"PLANTED=" + value}
	ttl := map[bool]string{false: "2s", true: "10s"}[inLab]
	s := n.start(ref, "--secret", "id=token,ttl="+ttl+",cmd="+vault+"/vault", "--secret", "id=fixed,env=PLANTED")

	assertEqual(t, "mode, owner and filesystem", n.sh(s.ID, "stat -c '%a %U' /run/secrets/fixed; stat -fc %T /run/secrets"), "400 user\ntmpfs")
	read := func() string { return n.sh(s.ID, "cat /run/secrets/token 2>/dev/null || true") }
	eventually(t, "the secret is renewed", func() bool { got := read(); return strings.HasPrefix(got, value) && got != value+" 1" })
	fatal.If(t, os.WriteFile(vault+"/sealed", nil, 0o600))
	eventually(t, "the expired secret is removed", func() bool { return read() == "" })
	assertEqual(t, "the secret with no ttl", n.sh(s.ID, "cat /run/secrets/fixed"), value)
	removeAll(t, vault+"/sealed")
	eventually(t, "the secret is back", func() bool { return read() != "" })

	logs := n.ok("sbxpull", "logs", s.ID).stdout
	assertContains(t, logs, "secret token expired")
	assertEqual(t, "the logs hold the value", strings.Contains(logs, value), false)
	n.sh(s.ID, "sync")
	files := must1(filepath.Glob("/proc/[0-9]*/cmdline"))(t)
	for _, dir := range []string{n.dirs.Sandboxes(), n.dirs.Data} {
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
			// Links to the template's files, and placeholder drives, are large and hold nothing new.
			if info, err := os.Lstat(path); err == nil && entry.Type().IsRegular() && (info.Size() < 1<<20 || strings.Contains(path, "scratch")) {
				files = append(files, path)
			}
			return nil
		})
	}
	for _, path := range files {
		if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(value)) {
			t.Errorf("%s holds the secret", path)
		}
	}
}

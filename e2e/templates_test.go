package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

// sharedTemplate is built by the first test that asks, and pushed to a directory
// store. Its builder's home is then deleted, so every use proves that a restore
// needs no path of the builder's.
type sharedTemplate struct {
	name string
	// recipe returns the directory to build, and any flags.
	recipe func(t *testing.T) (dir string, flags []string)

	mu    sync.Mutex
	tried bool
	built bool
}

// ref returns the template's reference. Tests must not change its store.
func (s *sharedTemplate) ref(t *testing.T) string {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	// With $SBX_TEST_STORE, runs share their templates. Empty it when the agent changes.
	store := filepath.Join(cmp.Or(os.Getenv("SBX_TEST_STORE"), sharedDir+"/store"), s.name)
	ref := "file://" + store + ":latest"
	if _, err := os.Stat(store + "/index.json"); err == nil && !s.tried {
		s.tried, s.built = true, true
	}
	if !s.tried {
		dir, flags := s.recipe(t) // it may skip
		s.tried = true
		n := newNode(t)
		n.build(dir, append(flags, "--push", ref)...)
		removeAll(t, n.home)
		s.built = true
	}
	if !s.built {
		t.Fatalf("the shared template %s failed to build in another test", s.name)
	}
	return ref
}

const motto = "a b=c $d"

func busyboxImage(t *testing.T) string {
	return testimage.Busybox(t, testimage.Options{
		Env: []string{"PATH=/opt/kit/bin:/bin", "MOTTO=" + motto}, User: "user", Workdir: "/home/user",
		Cmd:   []string{"greet"},
		Files: map[string]string{"opt/kit/bin/greet": "#!/bin/sh\necho hello\n", "srv/index.html": "served\n", "tmp/baked": "baked\n"},
	})
}

// busybox runs as "user" in /home/user, and serves "served\n" on loopback port 8080.
// Its clock read 2001 at the snapshot.
var busybox = &sharedTemplate{name: "busybox", recipe: func(t *testing.T) (string, []string) {
	return writeTree(t, map[string]string{"template.yaml": `
name: busybox
from: ` + busyboxImage(t) + `
cpus: 1
memory: 192MiB
disk: 256MiB
start: [httpd, -f, -p, "127.0.0.1:8080", -h, /srv]
ready: {tcp: 8080}
warmup: {run: "date -s 2001-01-01 && echo warm > /tmp/warmed && chown user /tmp/warmed", user: root}
check: [grep, -q, warm, /tmp/warmed]
`}), nil
}}

// hooked was saved while a process kept creating and renaming files. Its
// on_restore writes $JOB_KEY and the secrets to /tmp/hook, or fails if $HOOK_FAILS is set.
var hooked = &sharedTemplate{name: "hooked", recipe: func(t *testing.T) (string, []string) {
	return writeTree(t, map[string]string{"template.yaml": `
name: hooked
from: ` + busyboxImage(t) + `
cpus: 2
memory: 192MiB
disk: 256MiB
start: mkdir churn; i=0; until [ -e /tmp/hook ]; do i=$((i+1)); echo $i > churn/new; mv churn/new churn/$((i % 20)); done
ready: {command: test -e churn/9}
warmup: dd if=/dev/zero bs=1M count=3 | tr '\0' w > big
on_restore: |
  [ -z "$HOOK_FAILS" ] || { cat /run/secrets/*; echo "the hook says no"; exit 7; }
  { echo "$JOB_KEY"; cat /run/secrets/* 2>/dev/null || true; } > /tmp/hook
`}), nil
}}

// terminalTemplate is the shipped Debian toolbox, with real curl, git, python3 and tmux.
var terminalTemplate = &sharedTemplate{name: "terminal", recipe: func(t *testing.T) (string, []string) {
	skipInLab(t, "a Debian toolbox takes too long to build there")
	return "../templates/terminal", []string{"--from", baseImage(t, "terminal")}
}}

// baseImage returns a Debian image that scripts/base-image made ahead.
func baseImage(t *testing.T, kind string) string {
	t.Helper()
	out, err := exec.Command("../scripts/base-image", "--cached", kind).Output()
	if err != nil {
		t.Skipf("no %s base image: run scripts/base-image %s, as `make test` does", kind, kind)
	}
	return strings.TrimSpace(string(out))
}

package e2e

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func TestAFailureNamesItsStageCauseAndOutput(t *testing.T) {
	t.Parallel()
	image := busyboxImage(t)
	for name, c := range map[string]struct {
		lines                string
		code                 int
		stage, cause, output string
		inLab                bool
	}{
		"start dies": {
			lines: "start: echo no display >&2; exit 7\nready: {tcp: 1, timeout: 1h}",
			code:  cli.ExitFailure, stage: "start", cause: "template.yaml:5): exit status 7", output: "no display",
		},
		"never ready": {
			lines: "start: echo on another port; sleep 1h\nready: {tcp: 81, timeout: 5s}",
			code:  cli.ExitFailure, stage: "ready", cause: "timed out after 5s; the last try: port 81", output: "on another port",
		},
		"warmup hangs": {
			lines: "warmup: {run: echo waiting; sleep 1h, timeout: 5s}",
			code:  cli.ExitFailure, stage: "warmup", cause: "timed out after 5s", output: "waiting",
		},
		"out of disk": {
			lines: "warmup: dd if=/dev/zero of=big bs=1M",
			code:  cli.ExitFailure, stage: "warmup", cause: "raise the recipe's disk, now 32 MiB", output: "No space left",
		},
		"out of memory": {
			lines: "warmup: fallocate -l 90M /dev/shm/ballast; dd if=/dev/zero of=/dev/null bs=100M count=1",
			code:  cli.ExitFailure, stage: "warmup", cause: "raise the recipe's memory, now 192 MiB",
		},
		"the guest stops": {
			lines: "warmup: {run: echo last words; sleep 1; echo c > /proc/sysrq-trigger, user: root}",
			code:  cli.ExitFailure, stage: "warmup", cause: "the guest stopped", output: "last words",
		},
		"on_restore fails": {
			lines: "on_restore: echo no key; exit 5",
			code:  cli.ExitGate, stage: "rehearsal", cause: "on_restore: exit status 5",
		},
		"check fails": {
			lines: "check: echo blank page; false", inLab: true,
			code: cli.ExitGate, stage: "rehearsal", cause: "check: echo blank page; false (", output: "blank page",
		},
	} {
		t.Run(name, func(t *testing.T) {
			if !c.inLab {
				skipInLab(t, "it costs a boot, and does not depend on the VMM")
			}
			t.Parallel()
			n, store := newNode(t), filepath.Join(t.TempDir(), "demo")
			r := n.fails("stage "+c.stage+": ", "sbxbuild", buildArgs(smallRecipe(t, image, c.lines, nil), "--json", "--push", "file://"+store)...)
			assertEqual(t, "status", r.code, c.code)
			_, message, _ := strings.Cut(r.stderr, "sbxbuild: ")
			assertContains(t, message, c.cause, c.output, "full log: "+n.dirs.Logs())
			var result builder.Result
			if err := json.Unmarshal([]byte(r.stdout), &result); err != nil || result.Failure.Stage != c.stage {
				t.Fatalf("%v in %s", err, r.stdout)
			}
			assertContains(t, result.Failure.Output, c.output)
			for _, dir := range []string{store, n.dirs.Store()} {
				if _, err := os.Stat(dir); err == nil {
					t.Errorf("%s was written to", dir)
				}
			}
			n.assertNoBuilds()
		})
	}
}

func TestBuildsThatFailBeforeABoot(t *testing.T) {
	t.Parallel()
	n, image := newNode(t), busyboxImage(t)
	good := smallRecipe(t, image, "", nil)
	refused := func(code int, want string, args ...string) {
		t.Helper()
		r := n.fails(want, "sbxbuild", args...)
		assertEqual(t, want, r.code, code)
		if strings.Contains(r.stderr, "==> boot") {
			t.Errorf("%q came after a boot", want)
		}
	}

	assertContains(t, n.ok("sbxbuild", "lint", good).stdout, "template.yaml: ok")
	misspelt := smallRecipe(t, image, "warmpu: true", nil)
	for _, command := range []string{"lint", "build"} {
		refused(cli.ExitInvalid, `template.yaml:5: unknown key "warmpu": did you mean "warmup"?`, command, misspelt)
	}
	refused(cli.ExitInvalid, "Dockerfile:2", "lint", writeTree(t, map[string]string{"template.yaml": "dockerfile: Dockerfile", "Dockerfile": "FROM scratch\nCOPY missing /\n"}))
	refused(cli.ExitInvalid, "end its name in .html", buildArgs(good, "--report", "report.txt")...)
	refused(cli.ExitInvalid, "--push", buildArgs(good, "--push", "")...)
	refused(cli.ExitTemporary, "--timeout ran out", buildArgs(good, "--timeout", "1ns")...)

	profile := strings.ReplaceAll(n.ok("sbxpull", "doctor", "--profile").stdout, `"`+runtime.GOARCH+`"`, `"riscv64"`)
	refused(cli.ExitGate, "riscv64", buildArgs(good, "--for", writeTree(t, map[string]string{"host.json": profile})+"/host.json")...)

	n.env = []string{"SBX_FIRECRACKER=" + filepath.Join(t.TempDir(), "absent")}
	if !inLab {
		refused(cli.ExitInvalid, "add --vmm qemu", "build", good, "--push", "file://"+t.TempDir()+"/demo")
	}
}

func TestShellOnFailure(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs a boot, and does not depend on the VMM")
	n := newNode(t)
	cmd := n.command("sbxbuild", buildArgs(smallRecipe(t, busyboxImage(t), "warmup: echo clue > evidence; false", nil), "--shell-on-failure")...)
	cmd.Stdin = strings.NewReader(`echo "$(id -un) found a $(cat evidence) and $MOTTO"`)
	r := n.finish(cmd)
	assertContains(t, r.stderr, "user found a clue and "+motto, "stage warmup")
	assertEqual(t, "status", r.code, cli.ExitFailure)
}

func TestABuildSecretInMemoryRefusesPublication(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs a boot, and does not depend on the VMM")
	const secret = "made-up-5e1f0c7a-secret"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, secret) }))
	defer server.Close()
	address := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "host.sbx.internal", 1)
	dir := smallRecipe(t, busyboxImage(t), "network: ['"+address+"']\nwarmup: wget -qO- http://"+address+" | tee /dev/shm/token", nil)

	n := newNode(t)
	n.env = []string{"TOKEN=" + secret}
	r := n.fails(`the secret "token" is in the guest's memory`, "sbxbuild",
		buildArgs(dir, "--secret", "id=token,env=TOKEN", "--report", n.home+"/report.html", "--report", n.home+"/report.json")...)
	assertEqual(t, "status", r.code, cli.ExitGate)
	assertContains(t, r.stderr, "warmup | ****")
	if leaks := filesWith(t, n.home, secret); len(leaks) > 0 || strings.Contains(r.stdout+r.stderr, secret) {
		t.Errorf("the secret is in %v, or in the output:\n%s", leaks, r.stderr)
	}
	n.fails("not found", "sbxbuild", "inspect", "demo")
}

// interruption is a signal, and the line of output on which a build gets it.
type interruption struct {
	signal syscall.Signal
	on     string
}

func TestInterruptedBuilds(t *testing.T) {
	t.Parallel()
	interruptions := []interruption{{syscall.SIGKILL, "check | checking"}}
	if !inLab {
		interruptions = append(interruptions,
			interruption{syscall.SIGINT, "==> boot"}, interruption{syscall.SIGKILL, "warmup | warming"},
			interruption{syscall.SIGTERM, "check | checking"}, interruption{syscall.SIGKILL, "==> pack"})
	}
	interruptBuilds(t, interruptions)
}

// interruptBuilds starts each build the moment that the one before it has
// ended, and at last lets two finish together.
func interruptBuilds(t *testing.T, interruptions []interruption) {
	n, ref := newNode(t), "file://"+t.TempDir()+"/demo:latest"
	dir := smallRecipe(t, busyboxImage(t), "start: sleep 1h\nready: true\nwarmup: echo warming; sleep 0.2\ncheck: echo checking; sleep 0.2", nil)
	args := buildArgs(dir, "--push", ref, "--no-cache", "--verify", "--clones", "2")
	for _, i := range interruptions {
		cmd := n.command("sbxbuild", args...)
		stderr, err := cmd.StderrPipe()
		if err != nil || cmd.Start() != nil {
			t.Fatal("the build did not start")
		}
		var output string
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			if output += lines.Text() + "\n"; strings.TrimSpace(lines.Text()) == i.on {
				_ = cmd.Process.Signal(i.signal)
			}
		}
		_ = cmd.Wait()
		if !strings.Contains(output, i.on) || cmd.ProcessState.ExitCode() > 0 && cmd.ProcessState.ExitCode() != cli.ExitInterrupted {
			t.Fatalf("%v on %q: %v\n%s", i.signal, i.on, cmd.ProcessState, output)
		}
		if i.signal != syscall.SIGKILL {
			n.assertNoBuilds()
		}
	}

	var builds [2]result
	var together sync.WaitGroup
	for i := range builds {
		together.Go(func() { builds[i] = n.try("sbxbuild", args...) })
	}
	together.Wait()
	if builds[0].code != 0 || builds[1].code != 0 {
		t.Fatalf("two builds together: %+v", builds)
	}
	n.assertNoBuilds()
	for _, ref := range []string{"demo", ref} {
		var verified builder.Result
		n.json(&verified, "sbxbuild", "verify", ref, "--clones", "2")
		assertContains(t, builds[0].stdout+builds[1].stdout, verified.Digest.String())
	}
}

// The first QEMU says what a kernel does on that fault, and ends after it has made its files.
func TestABootThatTheEmulatorBreaksIsTriedAgain(t *testing.T) {
	t.Parallel()
	if inLab {
		t.Skip("it is about QEMU")
	}
	qemu := must1(exec.LookPath("qemu-system-x86_64"))(t)
	bin := writeTree(t, map[string]string{"qemu-system-x86_64": `#!/bin/sh
case "$*" in *-kernel*) if mkdir "$0.broke" 2>/dev/null; then echo "Oops: int3: 0000"; exec ` + qemu + ` "$@" -initrd "$0"; fi; esac
exec ` + qemu + ` "$@"`})
	n := newNode(t)
	n.env = []string{"PATH=" + bin + ":" + os.Getenv("PATH")}
	n.build(smallRecipe(t, busyboxImage(t), "cpus: 2", nil))
	must1(os.Stat(bin + "/qemu-system-x86_64.broke"))(t)
}

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

const (
	smallDockerfileRecipe = "name: demo\ndockerfile: Dockerfile\nmemory: 192MiB\ndisk: 32MiB\n"
	buildToken            = "made-up-9b41d7e2-token"
)

// twoStages has one RUN in each stage, since each costs a boot.
const twoStages = `FROM base AS build
ARG SERVER RELEASE=1
USER root
WORKDIR /out
RUN --mount=type=bind,source=src,target=/src --mount=type=cache,target=/var/cache/kit \
    --mount=type=secret,id=token <<EOF
set -e
echo "the token is $(cat /run/secrets/token)"
wget -qO fetched --header "Authorization: $(cat /run/secrets/token)" "http://$SERVER/"
if touch /src/new 2>/dev/null; then exit 9; fi
echo "$RELEASE" >> /var/cache/kit/runs
cp /var/cache/kit/runs /src/code .
EOF

FROM base
COPY --from=build /out /app/built
COPY --chown=user:extra a.txt b.txt docs/*.md /app/
USER root
RUN --mount=type=secret,id=token,target=/made/for/token --mount=type=cache,target=/made/cache \
    --mount=type=tmpfs,target=/srv/scratch --mount=source=src,target=/rw,rw <<EOF
#!/bin/sh -e
test -s /made/for/token
echo gone | tee /made/cache/x /srv/scratch/x /rw/code
rm /srv/index.html
rm -r /opt/kit && mkdir /opt/kit
ln /app/a.txt /app/same.txt
sleep 1h &
EOF
ENV GREETING="hello there"
LABEL kind=demo
EXPOSE 8080
USER user
WORKDIR /app/work
CMD ["httpd", "-f", "-p", "127.0.0.1:8080", "-h", "/app"]
`

// stepReasons gives, for each step, "cached" or why it was not.
func stepReasons(r builder.Result) string {
	var reasons []string
	for _, step := range r.Steps {
		reasons = append(reasons, cmp.Or(step.Reason, "cached"))
	}
	return strings.Join(reasons, "; ")
}

// tokenServer returns the address, as a guest names it, of a server that wants buildToken.
func tokenServer(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != buildToken {
			w.WriteHeader(http.StatusForbidden)
		}
		_, _ = io.WriteString(w, "private\n")
	}))
	t.Cleanup(server.Close)
	return strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "host.sbx.internal", 1)
}

func TestDockerfile(t *testing.T) {
	t.Parallel()
	n, server := newNode(t), tokenServer(t)
	dir := writeTree(t, map[string]string{
		"template.yaml": smallDockerfileRecipe + "network: none\nstart: image\nready: {tcp: 8080}\nwarmup: ./warmup.sh\non_restore: touch own\n",
		"warmup.sh":     "echo first > warmed",
		"Dockerfile":    twoStages, ".dockerignore": "docs/draft*",
		"src/code": "code\n", "a.txt": "a\n", "b.txt": "b\n", "docs/c.md": "c\n", "docs/draft.md": "",
	})
	remote := "file://" + t.TempDir() + "/steps:main"
	flags := []string{"--from", busyboxImage(t), "--allow", server, "--build-arg", "SERVER=" + server,
		"--secret", "id=token,src=" + writeTree(t, map[string]string{"token": buildToken + "\n"}) + "/token"}

	built := n.build(dir, append(flags, "--cache-to", remote)...)
	assertContains(t, built.stderr, "run | the token is ****", "0 of 6 steps cached")
	id := n.start("demo").ID
	assertEqual(t, "the files", n.sh(id, "cd /app; cat a.txt b.txt c.md built/fetched built/code work/warmed; ls *.md"), "a\nb\nc\nprivate\ncode\nfirst\nc.md")
	assertEqual(t, "owners and links", n.sh(id, "stat -c '%U:%G %h' /app/b.txt /app/same.txt; stat -c %U ."), "user:extra 1\nuser:extra 2\nuser")
	assertEqual(t, "the settings", n.sh(id, `echo "$(id -un) $PWD $GREETING${SERVER:-}"; wget -qO- localhost:8080/a.txt`), "user /app/work hello there\na")
	assertEqual(t, "what was deleted or only mounted", n.sh(id, "find /srv /opt/kit -mindepth 1; ls -d /made /rw /src /out 2>/dev/null || true"), "")

	exported := t.TempDir()
	n.ok("sbxpull", "export", "demo", exported)
	if leaks := append(filesWith(t, exported, buildToken), filesWith(t, n.dirs.Logs(), buildToken)...); len(leaks) > 0 || strings.Contains(built.stderr, buildToken) {
		t.Errorf("the secret is in %v, or in the output:\n%s", leaks, built.stderr)
	}
	assertContains(t, n.build(dir, flags...).stderr, "nothing has changed")

	t.Run("as an OCI image", func(t *testing.T) { checkColdImage(n.in(t)) })
	t.Run("the warm-up changed", func(t *testing.T) {
		skipInLab(t, "it adds a boot, and nothing that depends on the VMM")
		if err := os.WriteFile(filepath.Join(dir, "warmup.sh"), []byte("echo second > warmed"), 0o644); err != nil {
			t.Fatal(err)
		}
		rebuilt := n.in(t).buildResult(dir, flags...)
		assertEqual(t, "the steps", stepReasons(rebuilt), strings.Repeat("cached; ", 5)+"cached")
		assertContains(t, stageOf(rebuilt, "rootfs").Note, "cached")
	})
	// These builds end in a step that fails, which spares the boots after it.
	stopAfter := func(t *testing.T, stages, command string) {
		skipInLab(t, "it adds a boot, and nothing that depends on the VMM")
		if err := os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(stages+command), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	t.Run("a cache mount lasts", func(t *testing.T) {
		stopAfter(t, twoStages, "RUN --mount=type=cache,target=/var/cache/kit sed 's/^/kept: /' /var/cache/kit/runs; false")
		n.in(t).fails("| kept: 1", "sbxbuild", buildArgs(dir, flags...)...)
	})
	t.Run("on an empty runner", func(t *testing.T) {
		stopAfter(t, twoStages, "COPY --chown=nobody-here a.txt /")
		r := newNode(t).fails("nobody-here", "sbxbuild", buildArgs(dir, append(flags, "--cache-from", remote)...)...)
		assertEqual(t, "cached steps", strings.Count(r.stderr, "(cached)"), 6)
	})
}

// checkColdImage exports the template of TestDockerfile, unpacks it with umoci,
// and runs it under gVisor.
func checkColdImage(n *node) {
	t := n.t
	skipInLab(t, "it needs umoci and runsc, and does not depend on the VMM")
	umoci, work := testimage.Tool(t, "umoci"), t.TempDir()
	n.fails("write oci:cold", "sbxbuild", "image", "demo", "cold")
	n.ok("sbxbuild", "image", "demo", "oci:"+work+"/layout:cold")
	unpack := []string{"unpack", fmt.Sprint("--rootless=", os.Geteuid() != 0), "--image", work + "/layout:cold", work + "/bundle"}
	if out, err := exec.Command(umoci, unpack...).CombinedOutput(); err != nil {
		t.Fatalf("umoci: %v\n%s", err, out)
	}
	warmed, _ := os.ReadFile(work + "/bundle/rootfs/app/work/warmed")
	assertEqual(t, "what the warm-up wrote", string(warmed), "first\n")
	if _, err := os.Stat(work + "/bundle/rootfs/app/work/own"); err == nil {
		t.Error("what on_restore makes is in the image")
	}
	config, _ := os.ReadFile(work + "/bundle/config.json")
	assertContains(t, string(config), `"httpd"`, `"GREETING=hello there"`, `"/app/work"`, `"8080/tcp"`, `"kind": "demo"`)

	runsc := func(args ...string) (string, error) {
		flags := []string{"--platform=ptrace", "--network=none", "--ignore-cgroups", "--root", work + "/runsc"}
		out, err := exec.CommandContext(t.Context(), testimage.Tool(t, "runsc"), append(flags, args...)...).CombinedOutput()
		return string(out), err
	}
	if out, err := runsc("do", "true"); err != nil {
		t.Skipf("gVisor does not run here: %v: %s", err, out)
	}
	var spec map[string]any
	if err := json.Unmarshal(config, &spec); err != nil {
		t.Fatal(err)
	}
	process := spec["process"].(map[string]any)
	process["terminal"], process["args"] = false, []string{"sh", "-c", `echo "$(id -un) $PWD $GREETING $(cat warmed)"`}
	config, _ = json.Marshal(spec)
	if err := os.WriteFile(work+"/bundle/config.json", config, 0o644); err != nil {
		t.Fatal(err)
	}
	if out, err := runsc("run", "--bundle", work+"/bundle", "cold"); err != nil || out != "user /app/work hello there first\n" {
		t.Errorf("under gVisor: %v: %q", err, out)
	}
}

func TestARunStepThatFailsSaysHow(t *testing.T) {
	t.Parallel()
	skipInLab(t, "each costs a boot, and none depends on the VMM")
	n, server := newNode(t), tokenServer(t)
	n.env = []string{"TOKEN=" + buildToken}
	dir, base := writeTree(t, map[string]string{"template.yaml": smallDockerfileRecipe + "network: ['" + server + "']", "a": ""}), busyboxImage(t)
	for i, c := range []struct {
		name, run, stdin string
		flags, want      []string
	}{
		{
			name: "a status", run: "--network=none echo clue > evidence; wget http://" + server + " 2>&1 | grep Forbidden || echo offline; exit 7",
			flags: []string{"--shell-on-failure"}, stdin: `echo "$(id -un) found a $(cat evidence)"`,
			want: []string{"exited with status 7", "its last output:\n", "\n  | offline", "user found a clue"},
		},
		{name: "a hang", run: "echo waiting; sleep 1h", flags: []string{"--step-timeout", "5s"}, want: []string{"still running after 5s"}},
		{name: "memory", run: "fallocate -l 90M /dev/shm/ballast; dd if=/dev/zero of=/dev/null bs=100M count=1", want: []string{"ran out of memory", "now 192 MiB"}},
		{name: "disk", run: "dd if=/dev/zero of=big bs=1M", want: []string{"ran out of disk space", "now 32 MiB", "No space left"}},
		{
			name: "a secret", run: "--mount=type=secret,id=token,env=TOKEN echo $TOKEN > .netrc",
			flags: []string{"--secret", "id=token,env=TOKEN"}, want: []string{"its layer holds the secret token"},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := n.in(t)
			if err := os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM "+base+"\nCOPY a /\nRUN "+c.run), 0o644); err != nil {
				t.Fatal(err)
			}
			cmd := n.command("sbxbuild", buildArgs(dir, c.flags...)...)
			cmd.Stdin = strings.NewReader(c.stdin)
			r := n.finish(cmd)
			assertContains(t, r.stderr, append(c.want, "Dockerfile:3: RUN ")...)
			assertEqual(t, "the step before it was cached", strings.Contains(r.stderr, "COPY a / (cached)"), i > 0)
			if r.code == 0 || r.code == cli.ExitInvalid {
				t.Errorf("status %d", r.code)
			}
			n.assertNoBuilds()
		})
	}
}

func TestABuildKilledInARunStepLeavesNothingToTheNext(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs two boots, and does not depend on the VMM")
	n := newNode(t)
	dir := writeTree(t, map[string]string{"template.yaml": smallDockerfileRecipe, "Dockerfile": "FROM " + busyboxImage(t) + `
USER root
RUN --mount=type=cache,target=/c if [ -e /c/mark ]; then echo "found $(cat /c/mark)"; exit 7; fi; \
    echo it > /c/mark; sync; echo "now" "running"; while :; do echo x > /c/new; mv /c/new /c/old; done`})
	killed, screen := n.command("sbxbuild", buildArgs(dir)...), new(printable.Tail)
	if killed.Stderr = screen; killed.Start() != nil {
		t.Fatal("sbxbuild did not start")
	}
	eventually(t, "the step is running", func() bool { return strings.Contains(screen.String(), "now running") })
	_ = killed.Process.Kill()
	_ = killed.Wait()

	n.fails("| found it", "sbxbuild", buildArgs(dir)...)
	steps := filepath.Join(n.dirs.Builds(), "dockerfile")
	if left, _ := filepath.Glob(steps + "/*/work/*"); len(left) > 0 || len(processesIn(steps)) > 0 {
		t.Errorf("left behind: the files %v and the processes %v", left, processesIn(steps))
	}
	volumes, _ := filepath.Glob(steps + "/*/volumes/*")
	testimage.Fsck(t, volumes[0])
}

func TestAptInstallsInARunStep(t *testing.T) {
	t.Parallel()
	skipInLab(t, "apt takes minutes there")
	repo := writeTree(t, map[string]string{
		"kit/DEBIAN/control": "Package: kit\nVersion: 1\nArchitecture: all\nMaintainer: sbxkit\nDescription: a test\n",
		"kit/usr/bin/kit":    "#!/bin/sh\necho installed\n",
	})
	fatal.If(t, exec.Command("sh", "-ec", `cd "$0"; dpkg-deb --root-owner-group --build kit
		{ cat kit/DEBIAN/control; echo "Filename: ./kit.deb"; echo "Size: $(stat -c %s kit.deb)"; echo "SHA256: $(sha256sum <kit.deb | cut -c-64)"; } >Packages`, repo).Run())
	server := httptest.NewServer(http.FileServer(http.Dir(repo)))
	defer server.Close()
	address := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "host.sbx.internal", 1)
	dir := writeTree(t, map[string]string{
		"template.yaml": "name: apt\ndockerfile: Dockerfile\nmemory: 512MiB\nnetwork: ['" + address + "']\ncheck: [kit]\n",
		"Dockerfile": "FROM " + baseImage(t, "terminal") + `
RUN rm -rf /etc/apt/sources.list.d/* && echo "deb [trusted=yes] http://` + address + `/ ./" > /etc/apt/sources.list && \
    apt-get update && apt-get install -y kit`,
	})
	assertContains(t, newNode(t).build(dir).stderr, "Setting up kit", "check | installed")
}

package dockerfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/vmm"
)

// untidySteps leave all that they can behind, in files and in the kernel. The last
// one writes down what it finds, and changes files that the others made.
const untidySteps = `FROM base
ARG SERVER
RUN --mount=type=secret,id=token --mount=type=cache,target=/cache --mount=source=note,target=/note <<EOF
set -e
cp /note /cache/note
mkdir -p /w/gone /w/opaque/old /w/moved/sub /w/mounted && cd /w
echo 1 | tee gone/f opaque/old/f moved/sub/f linked owned
ln linked second; ln linked third; chown 1000:2000 owned; chmod 4750 owned; chmod 600 /noted; mkfifo pipe
cp /run/secrets/token /dev/shm/left; cp /run/secrets/token /dev/left
mount -t tmpfs left mounted; hostname left; echo "1.2.3.4 left" >> /etc/hosts
echo 7 > /proc/sys/vm/swappiness; ip addr add 10.9.9.9/32 dev eth0; ip route del default; date -s 2001-01-01
setsid sleep 1h &
EOF
RUN --network=none ! wget -qO- $SERVER && cd /w && rm -r gone opaque second && mkdir opaque && mv moved renamed
COPY --chown=user note /w/renamed/
RUN --mount=type=cache,target=/cache wget -qO /w/fetched $SERVER && cp /cache/note /w/cached
RUN <<EOF
set -e
found=$(find /w /noted -exec stat -c '%n %F %a %u:%g %h %i %s %Y' {} +
	cat /w/fetched /w/cached /etc/hosts /proc/sys/vm/swappiness; cut -d' ' -f1-3 /proc/mounts | sort
	hostname; ip -o -4 addr; ip route; ls /dev /dev/shm | grep left || true
	ulimit -n; pidof sleep || echo alone; date +%Y | grep -c 2001 || true)
cd /w; echo "$found" > found
rm third; rm -r renamed/sub; mkdir renamed/sub; mv opaque last; ln owned fourth; chmod 640 /noted
touch -d '2020-01-01 00:00:00' . found renamed renamed/sub last
EOF
`

// newGuestProject runs its steps on real guests: Firecracker's in scripts/lab.
func newGuestProject(t *testing.T, files map[string]string) *project {
	name := "qemu"
	if os.Getenv("SBX_LAB") != "" {
		name = "firecracker"
	}
	choice, err := platform.Choose(home.Dirs{Cache: t.TempDir()}, name)
	if err != nil {
		t.Skip(err)
	}
	if dir := t.TempDir(); os.Getenv("SBX_AGENT") == "" {
		t.Setenv("SBX_AGENT", filepath.Join(dir, "sbxagent"))
		if out, err := exec.Command("go", "build", "-o", dir, "github.com/sbxkit/sbxkit/cmd/sbxagent").CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	spec := boot.Spec{Driver: choice.Driver, Kernel: kerneltest.Load(t), CPUs: 1, Memory: 192 << 20, Disk: 32 << 20}
	p := newProject(t, files)
	p.opts.Boot = func() boot.Spec { return spec }
	p.opts.From = testimage.Busybox(t, testimage.Options{Entries: []testimage.Entry{testimage.File("noted", "x").WithXattr("user.note", " noted")}})
	return p
}

// runOnGuests returns the finished build, whose layers can still be read.
func (p *project) runOnGuests() *Build {
	p.Helper()
	p.log.Reset()
	p.opts.Log = buildlog.New(io.MultiWriter(&p.log, p.Output()), redact.New(p.opts.Secrets))
	b, err := Plan(p.Context(), p.opts)
	p.must(err)
	p.Cleanup(func() { b.Close() })
	_, _, err = b.Run(p.Context())
	p.must(err)
	return b
}

// layerAfterABoot runs a step in a guest that is booted for it, on a drive that is written for it.
func (p *project) layerAfterABoot(s *step) []byte {
	spec := p.opts.Boot()
	spec.Step, spec.Dir, spec.Rootfs = true, p.TempDir(), filepath.Join(p.TempDir(), "rootfs")
	_, err := rootfs.Write(p.Context(), spec.Rootfs, rootfs.Layers(s.parent.layers), rootfs.Options{})
	p.must(err)
	m, err := boot.Start(p.Context(), spec)
	p.must(err)
	defer m.Close()
	exit, err := m.Guest.Exec(p.Context(), s.action.(*runAction).command)
	p.must(err)
	p.equal("the status", exit.Code, 0)
	var layer bytes.Buffer
	p.must(m.Guest.ExportLayer(p.Context(), &layer))
	return layer.Bytes()
}

func TestStepsOnGuests(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "served\n") }))
	defer server.Close()
	address := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "host.sbx.internal", 1)
	p := newGuestProject(t, map[string]string{"Dockerfile": untidySteps, "note": "a note\n"})
	p.opts.BuildArgs, p.opts.Secrets = map[string]string{"SERVER": "http://" + address}, map[string][]byte{"token": []byte("made-up-token")}
	p.opts.Network.Policy.Allow = []string{address}

	b := p.runOnGuests()
	last := b.steps[len(b.steps)-1]
	files := p.describe(last.result.layers)
	if found := files["w/found"]; strings.Contains(found, "left") || !strings.Contains(found, "served\na note\n") || !strings.HasSuffix(found, "alone\n0\n") {
		t.Errorf("the last step found:\n%s", found)
	}
	p.equal("a file with an attribute", files["noted"], "640 0:0 x noted")
	if want := p.layerAfterABoot(last); last.result.layers[len(last.parent.layers)].DiffID != digest.FromBytes(want) {
		t.Errorf("the last step's layer is another after a boot. It found:\n%s\nAfter a boot:\n%s", files["w/found"], bytes.ReplaceAll(want, []byte{0}, nil))
	}

	// Each of these builds has two new steps.
	lines, added := untidySteps, 0
	buildMore := func(warning string) *standby {
		t.Helper()
		for range 2 {
			added++
			lines += fmt.Sprintf("RUN head -c 16 /dev/urandom > /random%d; cp /proc/sys/kernel/random/boot_id /random-id%[1]d\n", added)
		}
		p.write("Dockerfile", lines)
		b = p.runOnGuests()
		if log := p.log.String(); !strings.Contains(log, warning) || strings.Count(log, "warning") != min(len(warning), 1) {
			t.Errorf("want only the warning %q in:\n%s", warning, log)
		}
		return b.runner.(*vmRunner).standby
	}
	first := b.runner.(*vmRunner).standby
	if first == nil {
		t.Fatalf("the steps were booted:\n%s", &p.log)
	}
	// This fails on the clock that the guest was saved with.
	lines += fmt.Sprintf("RUN [ $(date +%%s) -ge %d ]\n", time.Now().Unix())
	p.equal("the next build's guest", buildMore("").id, first.id)
	p.must(os.Truncate(first.State, 100))
	buildMore("did not start")

	// The damaged guest is gone, so this build tries to save another.
	spec := p.opts.Boot()
	spec.Driver = neverSaves{spec.Driver}
	p.opts.Boot = func() boot.Spec { return spec }
	buildMore("no guest could be saved")

	random := map[string]bool{}
	for name, content := range p.describe(b.target.files.layers) {
		if strings.HasPrefix(name, "random") {
			random[content] = true
		}
	}
	p.equal("different random numbers", len(random), 2*added)
}

type neverSaves struct{ vmm.Driver }

func (d neverSaves) Connect(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	vm, err := d.Driver.Connect(ctx, spec)
	return unsavedVM{vm}, err
}

type unsavedVM struct{ vmm.VM }

func (unsavedVM) Snapshot(context.Context, string, string) error { return errors.ErrUnsupported }

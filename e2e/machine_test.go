package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
)

func TestAGuestIsAnOrdinaryMachine(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	info := n.start(busybox.ref(t), "-p", "0:82", "-p", "0:83", "-p", "0:84")
	id, root := info.ID, []string{"-u", "root"}

	t.Run("modules load on demand", func(t *testing.T) {
		got := n.in(t).sh(id, `ip link add br9 type bridge; ip link add type veth; modprobe dummy; modprobe overlay
			losetup -f; mount -t vfat /dev/null /srv 2>/dev/null || true
			cut -d' ' -f1 /proc/modules; ls /sys/class/net`, root...)
		assertContains(t, got, "bridge\n", "veth\n", "dummy\n", "loop\n", "vfat\n", "br9\n", "veth1")
	})
	t.Run("settings and devices", func(t *testing.T) {
		got := n.in(t).sh(id, `cd /proc/sys; cat fs/inotify/max_user_watches vm/max_map_count net/ipv4/ping_group_range; ulimit -u
			exec 3<>/dev/fuse 4<>/dev/net/tun 5<>/dev/ptmx; stat -c %a /dev/vdb`, "-u", "1500")
		assertEqual(t, "settings", got, "524288\n1048576\n0\t2147483647\nunlimited\n600")
	})
	t.Run("a port is reached on any address", func(t *testing.T) {
		n.in(t).sh(id, "httpd -p 192.0.2.2:82 -h /srv; httpd -p 127.0.0.9:83 -h /srv; httpd -p '[::1]:84' -h /srv")
		for _, port := range info.Ports {
			reply, err := http.Get("http://" + port.Address)
			fatal.If(t, err)
			assertEqual(t, "reply", string(must1(io.ReadAll(reply.Body))(t)), "served\n")
			reply.Body.Close()
		}
	})
	t.Run("files that the kernel makes up are copied", func(t *testing.T) {
		n, dir := n.in(t), t.TempDir()
		for _, path := range []string{"/proc/version", "/sys/class/net/lo/mtu", "/proc/sys/vm"} {
			n.ok("sbxpull", "cp", id+":"+path, dir)
		}
		assertEqual(t, "/proc", readFile(t, dir+"/version"), n.sh(id, "cat /proc/version")+"\n")
		assertEqual(t, "/sys", readFile(t, dir+"/mtu"), "65536\n")
		assertEqual(t, "in a tree", readFile(t, dir+"/vm/max_map_count"), "1048576\n")
		n.fails("permission denied", "sbxpull", "cp", id+":/proc/sys/vm/drop_caches", dir)
	})
}

const initScript = `#!/bin/sh
[ $$ = 1 ] || exit 9
trap 'echo asked > /state/stop; exit' QUIT
httpd -p 192.0.2.2:82 -h /engine
echo "init speaks"
while :; do sleep 1 & wait; done
`

func initRecipe(t *testing.T, lines string) string {
	image := testimage.Busybox(t, testimage.Options{Files: map[string]string{"init": initScript}, Entries: []testimage.Entry{
		testimage.Dir("engine").WithOwner(7, 8).WithMode(0o2775), testimage.File("engine/index.html", "kept\n").WithOwner(7, 8),
	}})
	return writeTree(t, map[string]string{
		"Dockerfile":    "FROM " + image + "\nVOLUME /engine /engine/inner /new/volume /sys/fs/cgroup\nSTOPSIGNAL SIGQUIT\nENTRYPOINT [\"/init\"]\n",
		"template.yaml": "name: init\ndockerfile: Dockerfile\nmemory: 192MiB\ndisk: 64MiB\nstart: image\nready: http://192.0.2.2:82/\n" + lines,
	})
}

func TestInitAndVolumes(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.build(initRecipe(t, "pid1: true\n"))
	id, other := n.start("init", "--state", "v", "--secret", "id=s,env=PATH").ID, n.start("init").ID

	assertEqual(t, "process 1", n.sh(id, "cat /proc/1/comm; ls /run/secrets; touch /state/x"), "init\ns")
	assertEqual(t, "its output", n.ok("sbxpull", "attach", "--no-follow", id, "1").stdout, "init speaks\n")
	pid := n.ok("sbxpull", "exec", "-d", id, "--", "sh", "-c", "echo $$").stdout
	assertEqual(t, "a command's pid", n.ok("sbxpull", "attach", id, strings.TrimSpace(pid)).stdout, pid)

	got := n.sh(id, `cd /engine; cat index.html; stat -c '%u:%g %a' . index.html; mkdir up work merged
		mount -t overlay -o lowerdir=/bin,upperdir=up,workdir=work none merged; echo mine > merged/note; cat up/note
		ip link add br9 type bridge; touch /new/volume/made`)
	assertEqual(t, "the volume", got, "kept\n7:8 2775\n7:8 644\nmine")
	assertEqual(t, "in another clone", n.sh(other, "ls /engine"), "index.html\ninner")
	assertContains(t, n.ok("sbxpull", "cp", id+":/", "-").stdout, "engine/up/note", "new/volume/made")

	n.ok("sbxpull", "kill", "-s", "KILL", other, "1")
	assertEqual(t, "the init's status", n.try("sbxpull", "attach", other, "1").code, 137)
	assertEqual(t, "after the init", n.sh(other, "pidof httpd || cat /proc/self/comm"), "cat")

	n.ok("sbxpull", "stop", id)
	id = n.start("init", "--state", "v").ID
	assertEqual(t, "the stop signal", n.sh(id, "cat /state/stop"), "asked")
}

func TestATemplateWithoutModules(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs a boot, and does not depend on the VMM")
	n := newNode(t)
	n.build(writeTree(t, map[string]string{"template.yaml": "name: bare\nmemory: 192MiB\ndisk: 32MiB\nmodules: false\nfrom: " + busyboxImage(t)}))
	got := n.ok("sbxpull", "run", "-u", "root", "bare", "--", "sh", "-c", "ip link add br9 type bridge || ls /dev/vda*").stdout
	assertEqual(t, "with no bridge, the image's disk", got, "/dev/vda\n")
}

func TestABuildSaysWhatItsGuestLacks(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	k := kerneltest.Load(t)
	lacking := kernel.Kernel{Release: k.Release, Digest: k.Digest, Modules: slices.DeleteFunc(slices.Clone(k.Modules), func(m string) bool { return strings.HasSuffix(m, "-tun.ko") })}
	if len(lacking.Modules) == len(k.Modules) {
		t.Skip("this kernel has tun built in")
	}
	dir := writeTree(t, map[string]string{"kernel.json": string(must1(json.Marshal(lacking))(t))})
	for _, name := range []string{"vmlinux", "modules"} {
		fatal.If(t, os.Symlink(filepath.Join(filepath.Dir(k.Path), name), filepath.Join(dir, name)))
	}
	recipe := initRecipe(t, "")
	r := n.fails("set pid1: true", "sbxbuild", buildArgs(recipe, "--kernel", dir+"/vmlinux")...)
	assertContains(t, r.stderr, "warning: the guest has no network", "pid1: true); the guest has no network")
	n.fails("boot: the guest has no network", "sbxbuild", buildArgs(recipe, "--kernel", dir+"/vmlinux", "--allow", "host.sbx.internal:1")...)
}

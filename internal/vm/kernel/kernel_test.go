package kernel

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func TestUnwrap(t *testing.T) {
	check := func(name string, data, want []byte, wantArch string) {
		if image, arch, err := unwrap(data); err != nil || arch != wantArch || !bytes.Equal(image, want) {
			t.Errorf("%s: %d bytes for %q, %v", name, len(image), arch, err)
		}
	}
	for _, kind := range []string{"gzip", "xz", "zstd", "lz4"} {
		check(kind+" bzImage", bzImage(t, kind), vmlinux(), "amd64")
		check(kind+" Image", compress(t, kind, armImage()), armImage(), "arm64")
	}
	check("zboot", zboot(t), armImage(), "arm64")
}

func TestSources(t *testing.T) {
	needAMD64(t)
	files := packageFiles(t)
	root, vmlinuz := tree(t, files), "boot/vmlinuz-"+testRelease
	linuxKit := map[string]string{"kernel": files[vmlinuz], linuxKitModules: string(tarOf(t, "", packageFiles(t)))}
	inModules := packageFiles(t)
	inModules[testModules+"vmlinuz"] = files[vmlinuz]
	delete(inModules, vmlinuz)
	digests := map[string]bool{}
	for name, source := range map[string]string{
		"vmlinuz":          filepath.Join(root, vmlinuz),
		"among modules":    filepath.Join(tree(t, inModules), testModules, "vmlinuz"),
		"directory":        root,
		"deb":              file(t, deb(t, files)),
		"image":            testimage.Layout(t, testimage.Options{Files: files}),
		"image, under usr": testimage.Layout(t, testimage.Options{}, tarOf(t, "usr/", inModules)),
		"LinuxKit image":   testimage.Layout(t, testimage.Options{Files: linuxKit}),
	} {
		t.Run(name, func(t *testing.T) {
			cache := t.TempDir()
			k, err := Load(t.Context(), source, cache, nil)
			fatal.If(t, err)
			image, _ := os.ReadFile(k.Path)
			if k.Release != testRelease || !slices.Equal(k.Modules, packageModules) || !bytes.Equal(image, vmlinux()) {
				t.Errorf("loaded %+v", k)
			}
			digests[k.Digest] = true
			for _, source := range []string{source, k.Path} {
				t.Setenv("SBX_KERNEL", source)
				again, err := Load(t.Context(), "", cache, logging.New(t.Errorf)) // it logs only when it unpacks
				if err != nil || again.Path != k.Path {
					t.Errorf("from %s again: %+v, %v", source, again, err)
				}
			}
		})
	}
	if len(digests) != 1 {
		t.Errorf("one kernel has the digests %v", digests)
	}
}

func TestAChangedFileIsUnpackedAgainButOnce(t *testing.T) {
	needAMD64(t)
	source, cache := file(t, string(vmlinux())), t.TempDir()
	first, err := Load(t.Context(), source, cache, nil)
	fatal.If(t, err)
	fatal.If(t, os.WriteFile(source, append(vmlinux(), 1), 0o644))
	fatal.If(t, os.MkdirAll(filepath.Join(cache, "unpacking/entry/vmlinux"), 0o755)) // as a killed run leaves it
	var unpacked atomic.Int32
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			k, err := Load(t.Context(), source, cache, logging.New(func(format string, _ ...any) {
				unpacked.Add(int32(strings.Count(format, "unpacking")))
			}))
			if err != nil || k.Digest == first.Digest {
				t.Errorf("loaded %+v, %v", k, err)
			}
		})
	}
	if group.Wait(); unpacked.Load() != 1 {
		t.Errorf("unpacked %d times", unpacked.Load())
	}
}

func TestBadSources(t *testing.T) {
	needAMD64(t)
	changed := func(name, content string) string {
		files := packageFiles(t)
		files[name] = content
		return file(t, deb(t, files))
	}
	for want, source := range map[string]string{
		"no such file":              "vmlinux-typo",
		"not a vmlinux":             file(t, "text"),
		"not a Linux kernel":        file(t, string(elfFile(""))),
		"is for arm64":              file(t, string(armImage())),
		"the file is cut short":     file(t, string(bzImage(t, "xz")[:1700])),
		"the package is cut short":  file(t, deb(t, nil)[:100]),
		"meta-package":              file(t, deb(t, map[string]string{"usr/share/doc/x": ""})),
		"several kernels":           changed("boot/vmlinuz-other", ""),
		"no overlay driver":         changed(testModules+"modules.builtin", "kernel/ext4.ko"),
		"module virtio: bad magic":  changed(testModules+"kernel/b/virtio.ko", strings.Repeat("damaged", 10)),
		"holds no boot/vmlinuz or ": testimage.Layout(t, testimage.Options{Files: map[string]string{"etc/motd": ""}}),
	} {
		cache := t.TempDir()
		if _, err := Load(t.Context(), source, cache, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left, _ := os.ReadDir(cache); len(left) > 0 {
			t.Errorf("%s: left %v", want, left)
		}
	}
}

func TestNamesStayInTheTree(t *testing.T) {
	parent := t.TempDir()
	out := extraction{dir: filepath.Join(parent, "tree")}
	fatal.If(t, out.fromTar(t.Context(), bytes.NewReader(tarOf(t, "", map[string]string{"lib/modules/../../../vmlinuz": "x"}))))
	if entries, _ := os.ReadDir(parent); len(entries) != 1 || entries[0].Name() != "tree" {
		t.Errorf("wrote %v", entries)
	}
}

// TestDistribution has scripts stand in for apt, with Ubuntu's split packages.
func TestDistribution(t *testing.T) {
	needAMD64(t)
	modules, vmlinuz := packageFiles(t), "boot/vmlinuz-"+testRelease
	image := map[string]string{vmlinuz: modules[vmlinuz]}
	delete(modules, vmlinuz)
	bin := tree(t, map[string]string{
		"apt-cache": `#!/bin/sh
case $4 in
linux-image-virtual) printf '%s\n  Depends: linux-image-1\n' $4 ;;
linux-image-1) printf '%s\n  Depends: kmod\n  Depends: linux-modules-1\n  Suggests: linux-modules-extra-1\n' $4 ;;
linux-modules-1) ;;
*) exit 100 ;;
esac`,
		"apt-get":         "#!/bin/sh\nshift 2; for name; do /bin/cp \"${0%/*}/$name\" $name.deb || exit; done",
		"linux-image-1":   deb(t, image),
		"linux-modules-1": deb(t, modules),
	})
	t.Setenv("SBX_KERNEL", "")
	t.Setenv("PATH", bin)
	cache := t.TempDir()
	k, err := Load(t.Context(), "", cache, nil)
	if err != nil || !slices.Equal(k.Modules, packageModules) {
		t.Fatalf("loaded %+v, %v", k, err)
	}

	t.Setenv("PATH", "")
	_, err = Load(t.Context(), "", cache, logging.New(t.Errorf))
	fatal.If(t, err)
	stale := `{"lists": "older", "packages": ["linux-image-1", "linux-modules-1"]}`
	fatal.If(t, os.WriteFile(filepath.Join(cache, "distribution.json"), []byte(stale), 0o644))
	var log string
	_, err = Load(t.Context(), "", cache, logging.New(func(format string, args ...any) { log = fmt.Sprintf(format, args...) }))
	if err != nil || !strings.Contains(log, "keeping the cached kernel") {
		t.Errorf("with apt broken: %q, %v", log, err)
	}

	defer func(root string) { hostRoot = root }(hostRoot)
	hostRoot = t.TempDir()
	if _, err := Load(t.Context(), "", t.TempDir(), nil); err == nil || !strings.Contains(err.Error(), Advice) {
		t.Errorf("with no apt and no cache: %v", err)
	}
	// Amazon Linux has its kernel in /boot, and Fedora beside its modules too.
	for _, name := range []string{vmlinuz, "usr/lib/modules/" + testRelease + "/vmlinuz"} {
		files := map[string]string{name: image[vmlinuz], "boot/vmlinuz-0-rescue-1": "junk"}
		for path, content := range modules {
			files["usr/"+strings.TrimPrefix(path, "usr/")] = content
		}
		hostRoot = tree(t, files)
		if k, err := Load(t.Context(), "", t.TempDir(), nil); err != nil || !slices.Equal(k.Modules, packageModules) {
			t.Errorf("with no apt, and the host's own %s: %+v, %v", name, k, err)
		}
	}
}

func TestInitramfs(t *testing.T) {
	needAMD64(t)
	busybox, content := testimage.BusyboxBinary(t)
	k, err := Load(t.Context(), tree(t, packageFiles(t)), t.TempDir(), nil)
	fatal.If(t, err)
	archive := filepath.Join(t.TempDir(), "initramfs")
	fatal.If(t, k.WriteInitramfs(archive, busybox))
	cpio := func(args ...string) string {
		out, err := exec.Command(busybox, append([]string{"cpio", "-F", archive}, args...)...).Output()
		fatal.If(t, err)
		return string(out)
	}
	want := "dev dev/console init modules modules/" + strings.Join(packageModules, " modules/")
	if got := strings.Join(strings.Fields(cpio("-t")), " "); got != want {
		t.Errorf("holds %s", got)
	}
	t.Chdir(t.TempDir())
	cpio("-i", "init")
	if program, _ := os.ReadFile("init"); string(program) != content {
		t.Error("/init is not the program")
	}
	for program, want := range map[string]string{"/bin/sh": "dynamically linked", archive: "not a Linux program"} {
		if err := k.WriteInitramfs(archive, program); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %s as init: %v", program, err)
		}
	}
}

func FuzzUnwrap(f *testing.F) {
	for _, seed := range [][]byte{vmlinux(), zboot(f), bzImage(f, "gzip"), bzImage(f, "lz4"), bzImage(f, "zstd")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		image, _, _ := unwrap(data)
		if release := releaseOf(image); release != "" && !filepath.IsLocal(release) {
			t.Errorf("release %q is used as a directory's name", release)
		}
	})
}

func TestLargeFilesAreCountedBeforeTheyAreHeld(t *testing.T) {
	mib := compress(t, "zstd", bytes.Repeat([]byte{1}, 1<<20))
	data, err := inflate(bytes.Repeat(mib, usualFile>>20+1))
	if fatal.If(t, err); len(data) != usualFile+1<<20 || bytes.Count(data, []byte{1}) != len(data) {
		t.Errorf("got %d bytes", len(data))
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err = inflate(bytes.Repeat(mib, 2*maxFile>>20))
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; !strings.Contains(fmt.Sprint(err), "larger than 768 MiB") || used > maxFile {
		t.Errorf("after allocating %d MiB: %v", used>>20, err)
	}
}

// A package writes nothing outside its directory, and its modules are safe to read.
func FuzzDeb(f *testing.F) {
	f.Add(deb(f, map[string]string{"boot/vmlinuz": "x"}))
	plain := string(tarOf(f, "../", map[string]string{testModules + "a.ko": string(elfFile("depends=a,b\x00"))}))
	f.Add(fmt.Sprintf("%s%-48s%-10d`\n%s", debMagic, "data.tar", len(plain), plain))
	f.Fuzz(func(t *testing.T, text string) {
		r, err := debData(strings.NewReader(text))
		if err != nil {
			return
		}
		parent := t.TempDir()
		e := extraction{dir: filepath.Join(parent, "in"), total: maxExtracted - 1<<20}
		_ = e.fromTar(t.Context(), io.LimitReader(r, 1<<20)) // what it wrote before failing counts too
		_, _ = readModules(e.dir, []string{"a"})
		if entries, _ := os.ReadDir(parent); len(entries) > 1 || len(entries) == 1 && entries[0].Name() != "in" {
			t.Errorf("it wrote %v", entries)
		}
	})
}

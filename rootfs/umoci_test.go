package rootfs_test

import (
	"archive/tar"
	"crypto/sha256"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

// For other stacks, or more: go test ./rootfs -run Umoci -rapid.seed=0 -rapid.checks=2000
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "50", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	syscall.Umask(0o022)
	m.Run()
}

// Few names, so that entries often meet.
func genPath(t *rapid.T, parts ...string) string {
	return strings.Join(rapid.SliceOfN(rapid.SampledFrom(append([]string{"a", "b", "c"}, parts...)), 1, 3).Draw(t, "path"), "/")
}

func genEntry(t *rapid.T) testimage.Entry {
	name := genPath(t)
	var e testimage.Entry
	switch rapid.SampledFrom([]string{"file", "symlink", "dir", "link", "whiteout", "opaque", "file", "link", "fifo"}).Draw(t, "kind") {
	case "file":
		content := strings.Repeat(rapid.SampledFrom([]string{"x", "yz", "\x00"}).Draw(t, "fill"), rapid.IntRange(0, 9000).Draw(t, "size"))
		e = file(name, content).WithMode(rapid.SampledFrom([]int64{0o644, 0o600, 0o4755}).Draw(t, "mode"))
	case "dir":
		e = dir(name).WithMode(rapid.SampledFrom([]int64{0o755, 0o700, 0o1777}).Draw(t, "mode"))
	case "symlink":
		e = symlink(name, rapid.SampledFrom([]string{"", "/"}).Draw(t, "root")+genPath(t, ".."))
	case "fifo":
		e = testimage.Special(name, tar.TypeFifo, 0, 0)
	case "link":
		return hardLink(name, genPath(t))
	case "whiteout":
		return marker(path.Join(path.Dir(name), ".wh."+path.Base(name)))
	case "opaque":
		return marker(path.Join(path.Dir(name), ".wh..wh..opq"))
	}
	if (e.Typeflag == tar.TypeReg || e.Typeflag == tar.TypeDir) && rapid.Bool().Draw(t, "xattr") {
		e = e.WithXattr("user.k", genPath(t))
	}
	id := rapid.SampledFrom([]int{0, 1000, 70001})
	return e.WithOwner(id.Draw(t, "uid"), id.Draw(t, "gid")).WithTime(time.Unix(rapid.Int64Range(1, 1<<31-1).Draw(t, "time"), 0))
}

// facts are what must agree about a file. A directory's date is not among them:
// umoci leaves the clock's on those that it makes.
type facts struct {
	Mode                   fs.FileMode
	UID, GID               int
	ModTime                int64
	Content, Target, Xattr string
	FirstName              string // which tells hard links
}

// survey describes every file of a tree, whose extra fills in owner and attribute.
func survey(tree fs.FS, extra func(name string, info fs.FileInfo, f *facts) (identity any)) map[string]facts {
	all, firstNames := map[string]facts{}, map[any]string{}
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info := fatal.Must(entry.Info())
		f := facts{Mode: info.Mode()}
		if !info.IsDir() {
			f.ModTime = info.ModTime().Unix()
		}
		switch info.Mode().Type() {
		case 0:
			f.Content = fmt.Sprintf("%x", sha256.Sum256(fatal.Must(fs.ReadFile(tree, name))))
		case fs.ModeSymlink:
			f.Target = fatal.Must(fs.ReadLink(tree, name))
		}
		identity := extra(name, info, &f)
		if firstNames[identity] == "" {
			firstNames[identity] = name
		}
		if f.FirstName = firstNames[identity]; os.Getuid() != 0 {
			f.UID, f.GID = 0, 0 // which umoci cannot set
		}
		all[name] = f
		return nil
	})
	return fatal.Must(all, err)
}

func surveyTree(tree *rootfs.Tree) map[string]facts {
	return survey(tree, func(name string, info fs.FileInfo, f *facts) any {
		hdr := info.Sys().(*tar.Header)
		f.UID, f.GID, f.Xattr = hdr.Uid, hdr.Gid, hdr.PAXRecords["SCHILY.xattr.user.k"]
		return tree.Identity(name)
	})
}

func surveyDir(dir string) map[string]facts {
	return survey(os.DirFS(dir), func(name string, info fs.FileInfo, f *facts) any {
		st, value := info.Sys().(*syscall.Stat_t), make([]byte, 64)
		n, _ := unix.Lgetxattr(filepath.Join(dir, name), "user.k", value)
		f.UID, f.GID, f.Xattr = int(st.Uid), int(st.Gid), string(value[:max(n, 0)])
		return st.Ino
	})
}

// genStack returns layers that flatten, and the tree that they make. Now and
// then it ends them with an entry that we refuse, and returns no tree.
func genStack(t *rapid.T, spool string) ([]entries, *rootfs.Tree) {
	layers := []entries{nil}
	for _, e := range rapid.SliceOfN(rapid.Custom(genEntry), 15, 40).Draw(t, "entries") {
		if rapid.IntRange(0, 9).Draw(t, "new layer") == 5 {
			layers = append(layers, nil)
		}
		top := &layers[len(layers)-1]
		if e.Typeflag == tar.TypeLink && replacesItsTarget(t, spool, layers, e) {
			continue
		}
		*top = append(*top, e)
		if tree, err := rootfs.Load(t.Context(), spool, stack(t, layers...)); err == nil {
			tree.Close()
		} else if rapid.IntRange(0, 40).Draw(t, "keep refused") == 20 {
			return layers, nil
		} else {
			*top = (*top)[:len(*top)-1]
		}
	}
	return layers, fatal.Must(rootfs.Load(t.Context(), spool, stack(t, layers...)))
}

// replacesItsTarget finds the hard links that umoci fails on and we take, as
// GNU tar writes one for a file that is listed twice.
func replacesItsTarget(t *rapid.T, spool string, layers []entries, link testimage.Entry) bool {
	const probeMode = 0o123
	before := fatal.Must(rootfs.Load(t.Context(), spool, stack(t, layers...)))
	defer before.Close()
	after, err := rootfs.Load(t.Context(), spool, append(stack(t, layers...), testimage.Tar(t, file(link.Name, "").WithMode(probeMode))))
	if err != nil {
		return false
	}
	defer after.Close()
	target, err := after.Lstat(link.Linkname)
	return before.Identity(link.Linkname) != nil && (err != nil || target.Mode() == probeMode)
}

func describe(layers []entries) string {
	var b strings.Builder
	for i, layer := range layers {
		for _, e := range layer {
			fmt.Fprintf(&b, "layer %d: %c %s %s\n", i+1, e.Typeflag, e.Name, e.Linkname)
		}
	}
	return b.String()
}

func TestAgreesWithUmoci(t *testing.T) {
	umoci := testimage.Tool(t, "umoci")
	compared, total := 0, 0
	rapid.Check(t, func(rt *rapid.T) {
		work := t.TempDir()
		layers, tree := genStack(rt, work)
		var tars []testimage.Layer
		for _, layer := range layers {
			tars = append(tars, testimage.Tar(rt, layer...))
		}
		name := strings.TrimPrefix(testimage.Layout(t, testimage.Options{}, tars...), "oci:")
		out, err := exec.Command(umoci, "raw", "unpack", fmt.Sprintf("--rootless=%t", os.Getuid() != 0), "--image", name, work+"/umoci").CombinedOutput()
		total++
		if tree == nil {
			if err == nil {
				rt.Fatalf("umoci takes what we refuse:\n%s", describe(layers))
			}
			return
		}
		defer tree.Close()
		if err != nil {
			rt.Fatalf("umoci: %v\n%s\n%s", err, out, describe(layers))
		}
		want := surveyDir(work + "/umoci")
		if diff := cmp.Diff(want, surveyTree(tree)); diff != "" {
			rt.Fatalf("-umoci +ours:\n%s\n%s", diff, describe(layers))
		}
		compared++

		// debugfs dumps neither FIFOs nor links nor attributes, which other tests see to.
		dumped := t.TempDir()
		testimage.Debugfs(t, convert(t, rootfs.Layers(tars)...).path, "rdump / "+dumped)
		got := surveyDir(dumped)
		for name, w := range want {
			g := got[name]
			if w.Mode.Type() != fs.ModeNamedPipe && (g.Content != w.Content || g.Target != w.Target || g.Mode.Perm() != w.Mode.Perm()) {
				rt.Fatalf("%s is %+v in the ext4, not %+v", name, g, w)
			}
		}
	})
	if compared < total/2 {
		t.Errorf("only %d of %d stacks were compared", compared, total)
	}
}

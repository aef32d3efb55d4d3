package dockerfile

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

// project is a build context with a cache, whose RUN steps need no VM.
type project struct {
	*testing.T
	dir  string
	opts Options
	// jobs are the RUN steps of the last build, and log is its output.
	jobs []job
	log  strings.Builder
	// onRun, if set, sees each job first.
	onRun func(job)
}

// baseImage has the given entries, and a user "app" (1000:1001) and a group "staff" (50).
func baseImage(t *testing.T, opts testimage.Options, entries ...testimage.Entry) string {
	return testimage.Layout(t, opts, testimage.Tar(t, append(entries,
		testimage.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
		testimage.File("etc/group", "root:x:0:\nstaff:x:50:\n"))...))
}

// newProject writes files as write does. FROM base then names a baseImage.
func newProject(t *testing.T, files map[string]string) *project {
	p := &project{T: t, dir: t.TempDir()}
	p.opts = Options{File: filepath.Join(p.dir, "Dockerfile"), CacheDir: t.TempDir()}
	p.opts.From = baseImage(t, testimage.Options{},
		testimage.Dir("usr/bin"), testimage.Symlink("bin", "usr/bin"), testimage.Dir("tmp").WithMode(0o1777))
	for name, content := range files {
		p.write(name, content)
	}
	return p
}

// write makes a file, a directory ("name/") or a symbolic link ("-> target").
func (p *project) write(name, content string) {
	p.Helper()
	path := filepath.Join(p.dir, name)
	p.must(os.MkdirAll(filepath.Dir(path), 0o755))
	p.must(os.Chmod(filepath.Dir(path), 0o755))
	if target, link := strings.CutPrefix(content, "-> "); link {
		p.must(os.Symlink(target, path))
	} else if strings.HasSuffix(name, "/") {
		p.must(cmp.Or(os.Mkdir(path, 0o755), os.Chmod(path, 0o755)))
	} else {
		p.must(cmp.Or(os.WriteFile(path, []byte(content), 0o644), os.Chmod(path, 0o644)))
	}
}

func (p *project) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *project) prepare(context.Context) {}

// run stands in for a VM. "RUN make NAME CONTENT" writes a file, "RUN fail"
// fails, and any other command changes nothing. Each prints its own text.
func (p *project) run(_ context.Context, j job, layer io.Writer) error {
	p.jobs = append(p.jobs, j)
	if p.onRun != nil {
		p.onRun(j)
	}
	text := j.command.Argv[len(j.command.Argv)-1]
	fmt.Fprintln(j.command.Stdout, "ran:", text)
	var made []testimage.Entry
	switch words := strings.Fields(text); words[0] {
	case "fail":
		return errkind.Mark(fmt.Errorf("it exited with status 1"), ErrStep)
	case "make":
		made = append(made, testimage.File(words[1], os.Expand(words[2], func(key string) string {
			value, _ := variables(j.command.Env).Get(key)
			return value
		})))
	}
	_, err := layer.Write(testimage.Tar(p, made...))
	return err
}

// outcome is what a build gave.
type outcome struct {
	key     string
	image   *image.Image
	results []StepResult
	// files describes each file that the base lacks or has otherwise.
	files map[string]string
}

// reasons lists, for each step, "cached" or why it was not.
func (o outcome) reasons() []string {
	var reasons []string
	for _, result := range o.results {
		reasons = append(reasons, cmp.Or(result.Reason, "cached"))
	}
	return reasons
}

func (p *project) try() (o outcome, err error) {
	p.jobs = nil
	p.log.Reset()
	p.opts.Log = buildlog.New(&p.log, redact.New(p.opts.Secrets))
	b, err := Plan(p.Context(), p.opts)
	if err != nil {
		return o, err
	}
	defer b.Close()
	b.runner, o.key = p, b.Key()
	if o.image, o.results, err = b.Run(p.Context()); err != nil {
		return o, err
	}
	o.files = p.describe(o.image.Layers)
	base := b.target.files
	for _, s := range slices.Backward(b.steps) {
		if s.result == base {
			base = s.parent
		}
	}
	for name, description := range p.describe(base.layers) {
		if o.files[name] == description {
			delete(o.files, name)
		}
	}
	return o, nil
}

func (p *project) build() outcome {
	p.Helper()
	o, err := p.try()
	p.must(err)
	return o
}

// describe gives "MODE UID:GID" and then "/", "-> TARGET" or the content.
func (p *project) describe(layers []image.Layer) map[string]string {
	tree, err := rootfs.Load(p.Context(), p.opts.CacheDir, rootfs.Layers(layers))
	p.must(err)
	defer tree.Close()
	described := map[string]string{}
	p.must(fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		p.must(err)
		info, _ := entry.Info()
		h := info.Sys().(*tar.Header)
		switch prefix := fmt.Sprintf("%o %d:%d ", h.Mode&0o7777, h.Uid, h.Gid); h.Typeflag {
		case tar.TypeDir:
			described[name] = prefix + "/"
		case tar.TypeSymlink:
			described[name] = "-> " + h.Linkname
		default:
			content, _ := fs.ReadFile(tree, name)
			described[name] = prefix + string(content) + h.PAXRecords["SCHILY.xattr.user.note"]
		}
		return nil
	}))
	return described
}

func (p *project) equal(what string, got, want any) {
	p.Helper()
	if diff := gocmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		p.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// refused checks that the build fails with kind, and says each of want.
func (p *project) refused(kind error, want ...string) {
	p.Helper()
	_, err := p.try()
	if !errors.Is(err, kind) {
		p.Fatalf("got the error %v, want one that wraps %q", err, kind)
	}
	for _, text := range want {
		if !strings.Contains(err.Error(), text) {
			p.Errorf("the error %q does not say %q", err, text)
		}
	}
}

package dockerfile

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/registry"
)

const (
	cached  = "cached"
	first   = "first build"
	earlier = "an earlier step changed"
	edited  = "the instruction is new or changed"
)

func TestEachStepSaysWhyItIsNotCached(t *testing.T) {
	const dockerfile = "FROM base\nRUN make one 1\nCOPY app /app\nARG V=1\nRUN make two $V\n"
	p := newProject(t, tree{"Dockerfile": dockerfile, "app/a": "A", "unused": ""})
	last := p.build()
	p.equal("at first", last.reasons(), []string{first, first, first})
	for _, c := range []struct {
		name    string
		change  func()
		want    []string
		sameKey bool
	}{
		{"nothing", func() {}, []string{cached, cached, cached}, true},
		{"a time", func() { _ = os.Chtimes(filepath.Join(p.dir, "app/a"), time.Now(), time.Unix(9, 0)) }, []string{cached, cached, cached}, true},
		{"comments", func() { p.write("Dockerfile", "# note\n\n"+dockerfile); p.write("unused", "x") }, []string{cached, cached, cached}, true},
		{"a setting", func() { p.write("Dockerfile", dockerfile+"CMD x") }, []string{cached, cached, cached}, false},
		{"content", func() { p.write("app/a", "B") }, []string{cached, "file app/a changed", earlier}, false},
		{"a mode", func() { _ = os.Chmod(filepath.Join(p.dir, "app/a"), 0o755) }, []string{cached, "file app/a changed", earlier}, false},
		{"a name", func() { _ = os.Rename(filepath.Join(p.dir, "app/a"), filepath.Join(p.dir, "app/b")) },
			[]string{cached, "file app/a was removed, file app/b was added", earlier}, false},
		{"an argument", func() { p.opts.BuildArgs = map[string]string{"V": "2"} }, []string{cached, cached, "variable V changed"}, false},
		{"a command", func() { p.write("Dockerfile", strings.Replace(dockerfile, "one 1", "one 2", 1)) }, []string{edited, earlier, earlier}, false},
		{"the base", func() { p.opts.From = baseImage(t, testimage.Options{}) },
			[]string{"the base image or an earlier step changed", earlier, earlier}, false},
		{"the base's name", func() { p.opts.From = baseImage(t, testimage.Options{}) }, []string{cached, cached, cached}, true},
		{"eviction", func() { os.RemoveAll(filepath.Join(p.opts.CacheDir, "v1/layers")) },
			[]string{"it has left the cache", "it has left the cache", "it has left the cache"}, true},
		{"no cache", func() { p.opts.NoCache = true }, []string{"--no-cache", "--no-cache", "--no-cache"}, true},
	} {
		c.change()
		built := p.build()
		p.equal("reasons after a change to "+c.name, built.reasons(), c.want)
		p.equal("the same key after a change to "+c.name, built.key == last.key, c.sameKey)
		last = built
	}
}

func TestASettledFileIsHashedAgainWhenOnlyItsContentChanges(t *testing.T) {
	t.Parallel()
	p := newProject(t, tree{"Dockerfile": "FROM base\nCOPY a /a", "a": "old"})
	path := filepath.Join(p.dir, "a")
	p.must(os.Chtimes(path, time.Time{}, time.Unix(9, 0)))
	time.Sleep(2100 * time.Millisecond)
	p.build()
	p.write("a", "new")
	p.must(os.Chtimes(path, time.Time{}, time.Unix(9, 0)))
	time.Sleep(2100 * time.Millisecond)
	p.equal("files", p.build().files, tree{"a": file + "new"})
}

func TestALayerIsNotReusedOnOtherFiles(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nRUN make one $http_proxy\nRUN make two 2"})
	p.build()
	// A proxy argument is in no key, so it plays a command that is not repeatable.
	p.write("Dockerfile", "FROM base\nRUN make one $http_proxy")
	p.opts.NoCache, p.opts.BuildArgs = true, map[string]string{"http_proxy": "x"}
	p.build()
	p.write("Dockerfile", "FROM base\nRUN make one $http_proxy\nRUN make two 2")
	p.opts.NoCache = false
	p.equal("reasons", p.build().reasons(), []string{cached, edited})
}

func TestCopyFromIsKeyedByTheFilesThatItTakes(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `FROM base AS build
ARG NOISE OUT
RUN make noise $NOISE
RUN make out x$OUT
FROM base
COPY --from=build /out /
RUN make more 1`})
	p.build()
	p.opts.BuildArgs = map[string]string{"NOISE": "1"}
	p.equal("with the same output", p.build().reasons()[2:], []string{cached, cached})
	p.opts.BuildArgs["OUT"] = "1"
	p.equal("with another", p.build().reasons()[2:], []string{"stage build changed", earlier})
}

func TestAFailedStepLeavesEarlierOnesCached(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nRUN make one 1\nRUN fail now"})
	p.refused(ErrStep, "Dockerfile:3: RUN fail now: it exited with status 1", "| ran: fail now")
	p.refused(ErrStep)
	if len(p.jobs) != 1 || !strings.Contains(p.log.String(), "it did not finish last time") {
		t.Errorf("%d steps ran again:\n%s", len(p.jobs), &p.log)
	}
}

func openRemote(p *project) (Remote, string) {
	dir := p.TempDir()
	ref, err := registry.ParseRef("file://" + dir + "/app:steps")
	p.must(err)
	store, err := registry.Open(p.Context(), ref, registry.Options{})
	p.must(err)
	return Remote{Store: store, Tag: ref.Tag}, dir
}

func TestRemoteCache(t *testing.T) {
	sources := tree{"a": "A", "Dockerfile": "FROM base AS b\nRUN make one 1\nRUN true\nFROM base\nCOPY a /\nCOPY --from=b /one /\nRUN make two 2\n"}
	p := newProject(t, sources)
	remote, storeDir := openRemote(p)
	// Each build is on an empty runner, with a checkout of its own.
	runner := func(dockerfile string) *project {
		p := newProject(t, sources)
		p.write("Dockerfile", dockerfile)
		p.opts.CacheFrom, p.opts.CacheTo = []Remote{remote}, &remote
		return p
	}
	want := runner(sources["Dockerfile"]).build()
	runner("FROM base\nRUN make other 1\nRUN fail").refused(ErrStep)

	got := runner(sources["Dockerfile"]).build()
	p.equal("reasons", got.reasons(), []string{cached, cached, cached, cached, cached})
	p.equal("the image", got.image.Digest, want.image.Digest)

	damaged := want.image.Layers[len(want.image.Layers)-1]
	blob := filepath.Join(storeDir, "app/blobs/sha256", damaged.Digest.Encoded())
	p.must(os.Remove(blob))
	p.must(os.WriteFile(blob, make([]byte, damaged.Size), 0o644))
	p = runner(sources["Dockerfile"])
	got = p.build()
	p.equal("reasons with a damaged layer", got.reasons(), []string{cached, cached, cached, cached, first})
	p.equal("files", got.files, want.files)
	if !strings.Contains(p.log.String(), "another digest") {
		t.Errorf("the damage was not reported:\n%s", &p.log)
	}
}

func TestCacheToDoesNotReplaceAnImage(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nRUN make one 1"})
	ref, err := registry.ParseRef("file://" + strings.TrimPrefix(p.opts.From, "oci:"))
	p.must(err)
	store, err := registry.Open(t.Context(), ref, registry.Options{})
	p.must(err)
	p.opts.CacheTo = &Remote{Store: store, Tag: ref.Tag}
	if _, err := p.try(); err == nil || !strings.Contains(err.Error(), "a tag of its own") {
		t.Errorf("got %v, want a refusal", err)
	}
}

// holders lists the files under dir whose content, once decompressed, holds text.
func holders(p *project, dir, text string) (found []string) {
	p.must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		f, err := os.Open(path)
		p.must(err)
		defer f.Close()
		plain, err := decompress.Reader(f)
		p.must(err)
		var content bytes.Buffer
		_, err = content.ReadFrom(plain)
		if strings.Contains(content.String(), text) {
			found = append(found, path)
		}
		return err
	}))
	return found
}

func TestSecretsAreNeverKept(t *testing.T) {
	const secret = "made-up-7f3a9c"
	p := newProject(t, tree{"token": secret + "\n"})
	remote, storeDir := openRemote(p)
	p.opts.Secrets, p.opts.CacheTo = map[string][]byte{"token": []byte(secret + "\n")}, &remote
	for _, leak := range []string{"RUN --mount=type=secret,id=token,env=T make leak $T", "COPY . /app"} {
		p.write("Dockerfile", "FROM base\nRUN make one 1\n"+leak)
		p.refused(ErrStep, "Dockerfile:3: ", "holds the secret token")
	}
	p.onRun = func(j job) { _, _ = j.command.Stderr.Write([]byte("the token is " + secret)) }
	p.write("Dockerfile", "FROM base\nRUN --mount=target=/src --mount=type=secret,id=token fail")
	p.refused(ErrStep, "the token is ****")
	p.equal("the secret is in the log", strings.Contains(p.log.String(), secret), false)
	p.equal("files with the secret", append(holders(p, p.opts.CacheDir, secret), holders(p, storeDir, secret)...), []string{})

	// A layer from a build that was not told of the secret is found out later.
	p.write("Dockerfile", "FROM base\nCOPY token /")
	secrets := p.opts.Secrets
	p.opts.Secrets, p.opts.CacheTo = nil, nil
	p.build()
	p.equal("files with the secret, while it is none", len(holders(p, p.opts.CacheDir, secret)), 1)
	p.opts.Secrets = secrets
	p.refused(ErrStep, "holds the secret token")
	p.equal("files with the secret", holders(p, p.opts.CacheDir, secret), []string{})
}

func TestCacheMountsLastUntilASecretGetsIn(t *testing.T) {
	p := newProject(t, nil)
	p.opts.Secrets = map[string][]byte{"token": []byte("made-up-7f3a9c")}
	// swap leaves text in a free part of the drive, and returns what was there.
	swap := func(text string) (old string) {
		p.onRun = func(j job) {
			drive, err := os.OpenFile(j.state, os.O_RDWR, 0)
			p.must(err)
			defer drive.Close()
			found := make([]byte, 4)
			_, _ = drive.ReadAt(found, volumeSize-1<<20)
			_, _ = drive.WriteAt([]byte(text), volumeSize-1<<20)
			old = strings.Trim(string(found), "\x00")
		}
		p.write("Dockerfile", "FROM base\nRUN --mount=type=cache,target=/c echo "+text[:4])
		p.build()
		return old
	}
	p.equal("found", []string{swap("aaaa"), swap("made-up-7f3a9c"), swap("bbbb"), swap("cccc")}, []string{"", "aaaa", "", "bbbb"})
	p.opts.NoCache = true
	p.equal("found with --no-cache", swap("dddd"), "")
}

func TestConcurrentBuildsShareACacheAndTakeTurnsAtCacheMounts(t *testing.T) {
	shared := newProject(t, tree{"a": "A", "Dockerfile": "FROM base\nCOPY a /\nARG N\nRUN --mount=type=cache,target=/c make n $N"})
	var turn sync.Mutex
	var builds sync.WaitGroup
	for _, n := range []string{"1", "2", "3", "4"} {
		p := &project{T: t, opts: shared.opts, onRun: func(job) {
			if !turn.TryLock() {
				t.Error("two VMs had the cache drive at once")
				return
			}
			time.Sleep(50 * time.Millisecond)
			turn.Unlock()
		}}
		p.opts.BuildArgs = map[string]string{"N": n}
		builds.Go(func() {
			built, err := p.try()
			p.equal("error", err, nil)
			p.equal("files", built.files, tree{"a": file + "A", "n": file + n})
		})
	}
	builds.Wait()
	left, _ := filepath.Glob(filepath.Join(shared.opts.CacheDir, "v1/work/*"))
	shared.equal("left behind", left, []string{})
}

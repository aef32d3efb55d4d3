package dockerfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/ulikunitz/xz"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/rootfs"
)

const (
	dir  = "755 0:0 /"
	file = "644 0:0 "
)

type tree = map[string]string

func sampleProject(t *testing.T, instructions string) *project {
	return newProject(t, tree{
		"Dockerfile": "FROM base\n" + instructions,
		"a.txt":      "A", "b.txt": "B", "with space": "S", "[id].js": "I",
		"src/main.c": "M", "src/lib/util.c": "U", "src/lib/util.h": "H", "src/empty/": "",
		"links/inner": "-> ../a.txt", "links/absolute": "-> /b.txt", "links/dir": "-> ../src/lib",
		"root/bin/tool": "T", "clash/tmp": "x", "odd/.wh.x": "", "loop": "-> loop",
	})
}

func TestCopy(t *testing.T) {
	for instructions, want := range map[string]tree{
		"COPY a.txt /x":                     {"x": file + "A"},
		"copy a.txt /x/y/":                  {"x": dir, "x/y": dir, "x/y/a.txt": file + "A"},
		"COPY a.txt /tmp":                   {"tmp/a.txt": file + "A"},
		"COPY a.txt /bin":                   {"usr/bin/a.txt": file + "A"},
		`COPY ["with space", "/new name"]`:  {"new name": file + "S"},
		"COPY a.txt b.txt src/main.c /tmp":  {"tmp/a.txt": file + "A", "tmp/b.txt": file + "B", "tmp/main.c": file + "M"},
		"COPY *.txt none* /tmp/":            {"tmp/a.txt": file + "A", "tmp/b.txt": file + "B"},
		"COPY s?c/*/*.h /tmp/":              {"tmp/util.h": file + "H"},
		"COPY [[]id].js /tmp/":              {"tmp/[id].js": file + "I"},
		"COPY src/lib /tmp":                 {"tmp/util.c": file + "U", "tmp/util.h": file + "H"},
		"COPY src/* /tmp/":                  {"tmp/main.c": file + "M", "tmp/util.c": file + "U", "tmp/util.h": file + "H"},
		"COPY --exclude=**/*.c src /tmp":    {"tmp/empty": dir, "tmp/lib": dir, "tmp/lib/util.h": file + "H"},
		"COPY --exclude=a* *.txt /tmp/":     {"tmp/b.txt": file + "B"},
		"COPY --parents src/**/*.h /tmp/":   {"tmp/src": dir, "tmp/src/lib": dir, "tmp/src/lib/util.h": file + "H"},
		"COPY --parents src/./lib/*.c /tmp": {"tmp/lib": dir, "tmp/lib/util.c": file + "U"},
		"COPY root/ /":                      {"usr/bin/tool": file + "T"},
		"COPY --link a.txt /tmp/":           {"tmp": dir, "tmp/a.txt": file + "A"},

		"COPY links/inner links/absolute /tmp/": {"tmp/inner": file + "A", "tmp/absolute": file + "B"},
		"COPY links/dir/util.c /x":              {"x": file + "U"},
		"COPY links /tmp":                       {"tmp/inner": "-> ../a.txt", "tmp/absolute": "-> /b.txt", "tmp/dir": "-> ../src/lib"},

		"COPY --chown=app a.txt /tmp/x/":               {"tmp/x": "755 1000:1001 /", "tmp/x/a.txt": "644 1000:1001 A"},
		"COPY --chown=app:staff a.txt /x":              {"x": "644 1000:50 A"},
		"COPY --chown=70001 a.txt /x":                  {"x": "644 70001:70001 A"},
		"COPY --chmod=4750 a.txt /x/y":                 {"x": "4750 0:0 /", "x/y": "4750 0:0 A"},
		"COPY --chmod=770 a.txt /tmp/new/deep/a":       {"tmp/new": "770 0:0 /", "tmp/new/deep": "770 0:0 /", "tmp/new/deep/a": "770 0:0 A"},
		"COPY --chmod=700 root/bin /tmp/x/y":           {"tmp/x": "700 0:0 /", "tmp/x/y": "700 0:0 /", "tmp/x/y/tool": "700 0:0 T"},
		"COPY --chmod=go-r a.txt /x/":                  {"x": dir, "x/a.txt": "600 0:0 A"},
		"COPY --link --chmod=600 a.txt /tmp/":          {"tmp/a.txt": "600 0:0 A"},
		"WORKDIR /tmp\nARG TO=\"\"\nCOPY a.txt $TO":    {"tmp/a.txt": file + "A"},
		"WORKDIR /x\nCOPY --link a.txt $TO":            {"x": dir, "x/a.txt": file + "A"},
		"WORKDIR /tmp\nWORKDIR $NONE\nADD a.txt .":     {"tmp/a.txt": file + "A"},
		"COPY --exclude=* --exclude=!a.txt $NONE /tmp": {"tmp/a.txt": file + "A"},
		"COPY ../../a.txt /x":                          {"x": file + "A"},
		"COPY a.txt b.txt /x":                          {"x": file + "B"},
		"ADD --keep-git-dir a.txt /x":                  {"x": file + "A"},
		"COPY --chmod=u+x,go=X root/bin /x":            {"x": "711 0:0 /", "x/tool": "700 0:0 T"},
		"USER app\nCOPY a.txt /x":                      {"x": file + "A"},
		"USER app\nWORKDIR /tmp/w\nWORKDIR v":          {"tmp/w": "755 1000:1001 /", "tmp/w/v": "755 1000:1001 /"},
		"USER app\nWORKDIR /tmp":                       {},
		"WORKDIR /bin\nCOPY a.txt .":                   {"usr/bin/a.txt": file + "A"},

		"ARG N=a\nENV D=/tmp\nCOPY ${N}.txt ${D:-/no}/${U:-z}":     {"tmp/z": file + "A"},
		"ENV V=1\nCOPY <<EOF /x\n\"$V\" \\$V\nEOF":                 {"x": file + "\"1\" $V\n"},
		"COPY <<-'one' <<two /tmp/\n\t$V\n\tone\n2\ntwo":           {"tmp/one": file + "$V\n", "tmp/two": file + "2\n"},
		"RUN make etc/passwd new:x:7:8\nCOPY --chown=new a.txt /x": {"etc/passwd": file + "new:x:7:8", "x": "644 7:8 A"},
	} {
		t.Run(instructions, func(t *testing.T) {
			t.Parallel()
			p := sampleProject(t, instructions)
			p.equal("files", p.build().files, want)
		})
	}
}

func TestCopyErrors(t *testing.T) {
	for instruction, want := range map[string]string{
		"COPY missing /x":                  "missing not found",
		"COPY --parents src/missing /x/":   "src/missing not found",
		"COPY src /etc/passwd":             "is not a directory",
		"COPY a.txt /etc/passwd/x":         "is not a directory",
		"COPY clash/ /":                    "a file cannot replace it",
		"COPY odd /x":                      "starts with .wh.",
		"COPY loop /x":                     "too many levels",
		"COPY [a /x/":                      "not a valid pattern",
		"COPY --chown=nobody a.txt /x":     `"nobody" is not in the image's /etc/passwd`,
		"COPY --chown=app:no a.txt /x":     `"no" is not in the image's /etc/group`,
		"COPY --link --chown=app a.txt /x": "use numbers",
		"COPY --chmod=999 a.txt /x":        "is not a mode",
		"COPY --chmod=17777 a.txt /x":      "is not a mode",
		"COPY http://localhost/x /x":       "use ADD",
		"WORKDIR /etc/passwd":              "is not a directory",
	} {
		t.Run(instruction, func(t *testing.T) {
			t.Parallel()
			sampleProject(t, instruction).refused(ErrInvalid, "Dockerfile:2: ", want)
		})
	}
}

func TestNothingOutsideTheContextIsRead(t *testing.T) {
	outside := t.TempDir()
	if err := os.WriteFile(filepath.Join(outside, "private"), []byte("private"), 0o644); err != nil {
		t.Fatal(err)
	}
	p := newProject(t, nil)
	relative, _ := filepath.Rel(p.dir, outside)
	p.write("in/absolute", "-> "+outside)
	p.write("in/file", "-> "+outside+"/private")
	p.write("relative", "-> "+relative)
	for _, source := range []string{relative + "/private", "in/../" + relative, outside + "/private",
		"in/file", "in/fil?", "in/absolute/", "in/absolute/private", "relative/private"} {
		for _, form := range []string{"COPY %s /x/", "ADD %s /x/", "COPY --parents %s /x/", "RUN --mount=source=%s,target=/x true"} {
			p.write("Dockerfile", "FROM base\n"+fmt.Sprintf(form, source))
			if source != "in/fil?" || !strings.Contains(form, "--parents") {
				p.refused(ErrInvalid, "Dockerfile:2: ")
			}
		}
	}
	p.write("Dockerfile", "FROM base\nCOPY in relative/* /tmp/")
	p.equal("files", p.build().files, tree{"tmp/absolute": "-> " + outside, "tmp/file": "-> " + outside + "/private"})
}

func TestDockerignore(t *testing.T) {
	p := newProject(t, tree{
		"Dockerfile":    "FROM scratch\nCOPY . /",
		".dockerignore": "\ufeff# comment\r\nDockerfile*\r\n.dockerignore\r\n**/*.log\r\n/build/\r\n !build/keep/*.o \r\nvendor\r\n!vendor/none",
		"a":             "A", "a.log": "", "sub/b.log": "", "build/x": "", "build/keep/k.o": "K", "build/keep/k.c": "", "vendor/v": "",
		"link": "-> a.log",
	})
	p.opts.From = ""
	first := p.build()
	p.equal("files", first.files, tree{"a": file + "A", "link": "-> a.log", "sub": dir, "build": dir, "build/keep": dir, "build/keep/k.o": file + "K"})
	p.write("a.log", "changed")
	p.equal("the key after a change to an ignored file", p.build().key, first.key)

	for _, source := range []string{"a.log", "link"} {
		p.write("Dockerfile", "FROM scratch\nCOPY "+source+" /")
		p.refused(ErrInvalid, "a.log is excluded by .dockerignore")
	}
	p.write("Dockerfile.dockerignore", "a\n")
	p.equal("files under the Dockerfile's own ignore file", p.build().files, tree{"link": file + "changed"})
	p.write("Dockerfile.dockerignore", "a\n[z\n")
	p.refused(ErrInvalid, "Dockerfile.dockerignore:2: ")
}

func TestCopyKeepsTheAttributesOfTheContext(t *testing.T) {
	p := newProject(t, tree{"d/tool": "T", "Dockerfile": "FROM base\nCOPY d /"})
	for _, note := range []string{"+one", "+two"} {
		err := syscall.Setxattr(p.dir+"/d/tool", "user.note", []byte(note), 0)
		if errors.Is(err, errors.ErrUnsupported) {
			t.Skip("this filesystem has no extended attributes")
		}
		p.must(err)
		p.equal("files", p.build().files, tree{"tool": file + "T" + note})
	}
}

func TestCopyFromKeepsOwnersLinksAndAttributes(t *testing.T) {
	tools := baseImage(t, testimage.Options{},
		testimage.File("opt/v3/tool", "T").WithMode(0o4755).WithOwner(7, 8).WithXattr("user.note", "+note"),
		testimage.HardLink("opt/v3/alias", "opt/v3/tool"), testimage.Symlink("opt/current", "/opt/v3"))
	p := newProject(t, tree{"Dockerfile": "FROM " + tools + " AS Tools\nFROM base\nCOPY --from=tools /opt/current /x\n" +
		"COPY --from=0 --chown=app opt/v3/t* /y\nCOPY --from=" + tools + " /opt/v3/alias /z"})
	const tool = "4755 7:8 T+note"
	p.equal("files", p.build().files, tree{"x": dir, "x/tool": tool, "x/alias": tool, "y": "4755 1000:1001 T+note", "z": tool})

	b, err := Plan(t.Context(), p.opts)
	p.must(err)
	defer b.Close()
	built, _, err := b.Run(t.Context())
	p.must(err)
	files, err := rootfs.Load(t.Context(), t.TempDir(), rootfs.Layers(built.Layers))
	p.must(err)
	defer files.Close()
	if files.Identity("/x/tool") != files.Identity("/x/alias") {
		t.Error("hard links were copied as two files")
	}
}

func compressed(p *project, data []byte, writer func(io.Writer) (io.WriteCloser, error)) string {
	var out bytes.Buffer
	w, err := writer(&out)
	p.must(err)
	_, _ = w.Write(data)
	p.must(w.Close())
	return out.String()
}

func TestAddUnpacksArchivesByContent(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nADD archive /"})
	archive := testimage.Tar(t, testimage.Dir("./").WithMode(0o700), testimage.File("./bin/t", "T").WithOwner(5, 6),
		testimage.HardLink("tmp/same", "./bin/t"), testimage.File("../../up", "U"))
	asGzip := func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil }
	for name, content := range map[string]string{
		"plain": string(archive),
		"gzip":  compressed(p, archive, asGzip),
		"xz":    compressed(p, archive, func(w io.Writer) (io.WriteCloser, error) { return xz.NewWriter(w) }),
		"zstd":  compressed(p, archive, func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) }),
	} {
		p.write("archive", content)
		p.equal(name, p.build().files, tree{"usr/bin/t": "644 5:6 T", "tmp/same": "644 5:6 T", "up": file + "U"})
	}
	p.write("Dockerfile", "FROM base\nADD --chmod=700 archive /")
	p.write("archive", string(testimage.Tar(t, testimage.File("tmp", "F"), testimage.Dir("etc/group"), testimage.File("new/n", "N"))))
	p.equal("clashes, and modes", p.build().files, tree{"tmp": file + "F", "etc/group": dir, "new": dir, "new/n": file + "N"})
	p.write("Dockerfile", "FROM base\nADD archive /")
	p.write("archive", "\x28\xb5\x2f\xfd\x00\xa8\x21\x00\x00text")
	p.refused(ErrInvalid, "Dockerfile:2: ", "window size is over the limit of 128 MiB")

	notTar := compressed(p, []byte("text"), asGzip)
	p.write("archive", notTar)
	p.equal("a compressed file", p.build().files, tree{"archive": file + notTar})

	p.write("archive", string(archive[:900]))
	p.refused(ErrInvalid, "unpacking archive")

	p.write("archive", string(archive))
	for _, instruction := range []string{"COPY", "ADD --unpack=false"} {
		p.write("Dockerfile", "FROM base\n"+instruction+" archive /")
		p.equal(instruction, p.build().files, tree{"archive": file + string(archive)})
	}
}

func TestAddURL(t *testing.T) {
	var content atomic.Value
	var requests, bodies atomic.Int32
	content.Store("one")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		switch etag := `"` + digest.FromString(content.Load().(string)).Encoded() + `"`; {
		case r.URL.Path == "/busy":
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.URL.Path == "/private" && r.Header.Get("Authorization") != "Bearer made-up-token":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path != "/dir/file" && r.URL.Path != "/private":
			http.NotFound(w, r)
		default:
			if r.Header.Get("If-None-Match") != etag {
				bodies.Add(1)
			}
			w.Header().Set("ETag", etag)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content.Load().(string)))
		}
	}))
	defer server.Close()
	host := fmt.Sprint(egress.HostName, ":", server.Listener.Addr().(*net.TCPAddr).Port)
	p := newProject(t, tree{"Dockerfile": "FROM base\nADD http://" + host + "/dir/file?v=1 /tmp/"})
	p.refused(ErrInvalid, "Dockerfile:2: ", host)
	p.equal("requests against the policy", requests.Load(), int32(0))

	p.opts.Network.Policy.Allow = []string{host}
	p.equal("files", p.build().files, tree{"tmp/file": "600 0:0 one"})
	p.equal("an unchanged file", p.build().reasons(), []string{"cached"})
	p.equal("downloads", bodies.Load(), int32(1))
	content.Store("two")
	p.equal("a changed file", p.build().reasons(), []string{"file file changed"})

	add := func(flags, path string) { p.write("Dockerfile", "FROM base\nADD "+flags+" http://"+host+path+" /tmp") }
	add("--checksum="+digest.FromString("one").String(), "/dir/file")
	p.refused(ErrInvalid, "has the digest "+digest.FromString("two").String())
	add("--checksum="+digest.FromString("two").String(), "/dir/file")
	requests.Store(0)
	p.equal("a pinned file", p.build().files, tree{"tmp/file": "600 0:0 two"})
	p.equal("requests for a pinned file that is cached", requests.Load(), int32(0))

	content.Store(string(testimage.Tar(t, testimage.File("inner", "I"))))
	add("--unpack", "/dir/file")
	p.equal("an unpacked download", p.build().files, tree{"tmp/inner": file + "I"})
	add("--exclude=none", "/private")
	p.refused(ErrInvalid, "id=HTTP_AUTH_TOKEN_"+egress.HostName)
	p.opts.Secrets = map[string][]byte{"HTTP_AUTH_TOKEN_" + egress.HostName: []byte("made-up-token\n")}
	p.equal("a private file", len(p.build().files), 1)
	add("", "/gone")
	p.refused(ErrInvalid, "404")
	add("", "/busy")
	p.refused(registry.ErrTemporary, "503")
}

func TestAFileThatChangesDuringTheBuildIsNotCachedUnderItsOldKey(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nRUN true\nCOPY a /a", "a": "old"})
	p.onRun = func(job) { p.write("a", "new") }
	p.refused(ErrInvalid, "a changed during the build")
	p.write("a", "old")
	p.equal("files", p.build().files, tree{"a": file + "old"})
}

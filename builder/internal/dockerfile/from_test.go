package dockerfile

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
)

func TestTriggers(t *testing.T) {
	p := newProject(t, tree{"note": "N", "Dockerfile": `FROM base AS tools
RUN make tool T
FROM base AS parent
ONBUILD ARG WHO=nobody
ONBUILD COPY note /heir
ONBUILD COPY --from=tools /tool /$WHO
onbuild COPY <<EOF /inline
$WHO
EOF
ONBUILD RUN make ran $WHO
FROM parent AS child
RUN make own $WHO
FROM child
`})
	p.opts.BuildArgs = map[string]string{"WHO": "me"}
	built := p.build()
	p.equal("files", built.files, tree{"heir": file + "N", "me": file + "T", "inline": file + "me\n", "ran": file + "me", "own": file + "me"})
	p.equal("commands, with none for the grandchild", len(p.jobs), 3)
	p.equal("a trigger's step", fmt.Sprint(built.results[0].Line, " ", built.results[0].Instruction), "11 ONBUILD COPY note /heir")

	p.opts.BuildArgs[argDisableOnbuild] = "true"
	p.equal("files with no triggers", p.build().files, tree{"own": file})
	p.opts.Target = "parent"
	built = p.build()
	settings, err := built.image.Settings()
	p.must(err)
	p.equal("the parent's files and triggers", []int{len(built.files), len(settings.OnBuild)}, []int{0, 5})
}

func TestALaterStageTakesOverAName(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base AS a\nRUN make x 1\nFROM a AS A\nRUN make y 2\nFROM a"})
	p.equal("files", p.build().files, tree{"x": file + "1", "y": file + "2"})
	if !strings.Contains(p.log.String(), "Dockerfile:3: the stage on line 1 is named a too") {
		t.Errorf("no warning in:\n%s", &p.log)
	}
}

func TestAStageForAnotherCPUGivesFilesButRunsNothing(t *testing.T) {
	p := newProject(t, nil)
	native, err := image.Open(t.Context(), baseImage(t, testimage.Options{}, testimage.File("libc", "Z")), image.Options{})
	p.must(err)
	foreign := "oci:" + t.TempDir()
	_, err = image.Write(t.Context(), foreign, &image.Image{Config: ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: "s390x"}}, Layers: native.Layers})
	p.must(err)
	const last = "\nFROM --platform=$TARGETPLATFORM/v2 base\nCOPY --from=0 libc /"
	p.write("Dockerfile", "FROM --platform=linux/s390x "+foreign+last)
	p.equal("files", p.build().files, tree{"libc": file + "Z"})
	p.write("Dockerfile", "FROM --platform=linux/s390x "+foreign+"\nRUN a"+last)
	p.refused(ErrInvalid, "Dockerfile:2: ", "--platform=$BUILDPLATFORM")
}

func TestAStageGetsTheNewestVariantThatItsCPURuns(t *testing.T) {
	p := newProject(t, nil)
	for _, variant := range []string{"v6", "v7", "v5"} {
		one, err := image.Open(t.Context(), baseImage(t, testimage.Options{}, testimage.File("libc", variant)), image.Options{})
		p.must(err)
		one.Config.Platform = ocispec.Platform{OS: "linux", Architecture: "arm", Variant: variant}
		_, err = image.Write(t.Context(), "oci:"+p.dir+"/arm:"+variant, &image.Image{Config: one.Config, Layers: one.Layers})
		p.must(err)
	}
	index, err := os.ReadFile(p.dir + "/arm/index.json")
	p.must(err)
	p.write("arm/index.json", regexp.MustCompile(`(ref\.name": ?)"v."`).ReplaceAllString(string(index), `$1"all"`))
	for platform, want := range map[string]string{"linux/arm/v6": "v6", "arm/7": "v7", "linux/arm": "v7", "armel": "v6", "linux/arm/v8": "v7", "arm/v5": "v5"} {
		p.write("Dockerfile", "FROM --platform="+platform+" oci:arm:all\nFROM base\nCOPY --from=0 libc /")
		p.equal(platform, p.build().files, tree{"libc": file + want})
	}
}

func TestBaseImagesComeThroughMirrors(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	p, server := newProject(t, nil), testserver.Registry(t)
	origin, mirror := testserver.Proxy(t, server.URL), testserver.Proxy(t, server.URL)
	tools, err := image.Open(t.Context(), baseImage(t, testimage.Options{}, testimage.File("tool", "T")), image.Options{})
	p.must(err)
	_, err = image.Write(t.Context(), server.Ref("tools:v1"), tools)
	p.must(err)
	p.opts.Registry.Mirrors = []registry.Mirror{{Origin: origin.Host, Location: mirror.Host}}
	p.write("Dockerfile", "FROM base\nCOPY --from="+origin.Host+"/tools:v1 tool /")
	p.equal("files", p.build().files, tree{"tool": file + "T"})
	if asked := fmt.Sprint(origin.Traffic().Log); strings.Contains(asked, "/blobs/") || mirror.Traffic().Requests == 0 {
		t.Errorf("the origin was asked for %s", asked)
	}
}

func TestNamedContexts(t *testing.T) {
	p := newProject(t, tree{"other/a": "A", "other/b": "", "other/.dockerignore": "b\n.*", "Dockerfile": `FROM oci:missing AS replaced
RUN fail
FROM base
COPY --from=docs / /tmp/
COPY --from=replaced a /x
COPY --from=tools:latest tool /y
`})
	p.opts.Contexts = map[string]string{
		"docs": filepath.Join(p.dir, "other"), "replaced": filepath.Join(p.dir, "other"),
		"tools": "docker-image://" + baseImage(t, testimage.Options{}, testimage.File("tool", "T")),
	}
	p.equal("files", p.build().files, tree{"tmp/a": file + "A", "x": file + "A", "y": file + "T"})
	p.write("other/a", "changed")
	p.equal("a changed file", p.build().files["x"], file+"changed")
	p.opts.Contexts["docs"] = filepath.Join(p.dir, "missing")
	p.refused(ErrInvalid, "Dockerfile:4: ", "missing")
}

func TestFormsThatDockerTakes(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `# check=skip=all;error=true
FROM base
ARG TARGETOSVERSION TARGETVARIANT
EXPOSE 8080:80 [::1]:53:53/UDP 90/
RUN --security=insecure --device=vendor.example/gpu a
`})
	p.opts.BuildArgs = map[string]string{"TARGETVARIANT": "v3", "NO_PROXY": "a.test", "ftp_proxy": ""}
	config := p.build().image.Config.Config
	p.equal("ports", config.ExposedPorts, map[string]struct{}{"80/tcp": {}, "53/udp": {}, "90/tcp": {}})
	p.equal("a step's variables", p.jobs[0].command.Env, []string{pathVariable, "TARGETOSVERSION=", "TARGETVARIANT=v3", "NO_PROXY=a.test", "no_proxy=a.test"})
	p.equal("a sandbox's variables", config.Env, []string{pathVariable})
	for _, warning := range []string{"Dockerfile:1: Docker's checks of undefined variables", "Dockerfile:5: a microVM gets no device"} {
		if !strings.Contains(p.log.String(), warning) {
			t.Errorf("no %q in:\n%s", warning, &p.log)
		}
	}
}

func TestLintRefusesWhatNoBaseImageCouldMend(t *testing.T) {
	for text, line := range map[string]int{
		"FROM scratch\nCOPY --from=$NOWHERE /a /a":       2,
		"FROM scratch\nCOPY $NOWHERE/a /a":               2,
		"FROM scratch\nVOLUME $NOWHERE":                  2,
		"FROM scratch\nARG A=${NOWHERE:?}":               2,
		"FROM scratch\nRUN --mount=target=. a":           2,
		"FROM base\nENV A=$HOME B=b\nCOPY $B /":          3,
		"FROM base\nENV A=$HOME B=http\nEXPOSE $B":       3,
		"FROM base\nCOPY $HOME/a missing /":              2,
		"FROM base\nWORKDIR /\nRUN --mount=target=. a":   3,
		"FROM base AS a\nONBUILD COPY missing /\nFROM a": 3,
	} {
		p := newProject(t, tree{"Dockerfile": text})
		if _, err := Lint(Options{File: p.opts.File}); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("Dockerfile:%d: ", line)) {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestLintWarnsOfWhatItCannotSettle(t *testing.T) {
	for line, want := range map[string]string{"STOPSIGNAL $SIGNAL": "this line cannot be checked", "COPY --chown=$UID missing /": "missing not found"} {
		p := newProject(t, tree{"Dockerfile": "FROM base\n" + line})
		found, err := Lint(Options{File: p.opts.File})
		if err != nil || len(found.Warnings) != 1 || !strings.Contains(found.Warnings[0], "Dockerfile:2: "+want) {
			t.Errorf("%s: %v, with the warnings %q", line, err, found.Warnings)
		}
	}
}

func TestAPlaceholderNeedsFrom(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM BASE_IMAGE"})
	_, err := Lint(p.opts)
	p.must(err)
	p.build()
	p.opts.From = ""
	if found, err := Lint(p.opts); err != nil || !strings.Contains(strings.Join(found.Warnings, "\n"), "Dockerfile:1: BASE_IMAGE stands in for an image") {
		t.Errorf("lint without --from: %v, with the warnings %q", err, found.Warnings)
	}
	p.refused(ErrInvalid, "Dockerfile:1: ", "pass --from IMAGE")
}

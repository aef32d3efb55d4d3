package dockerfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/registry/image"
)

const pathVariable = "PATH=" + defaultPath

func TestSettings(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `# syntax=docker/dockerfile:1.7
FROM base AS first
ARG PORTS="53/UDP 7000-7001"
ENV A=1 MOTTO="a b=c \$d"
ENV A=2 B=$A PATH=/opt/kit/bin:$PATH
ENV OLD style value
LABEL version=$A "with space"='$A'
MAINTAINER someone
EXPOSE 80 $PORTS
USER app:staff
WORKDIR /tmp
WORKDIR ../tmp/$A
SHELL ["/bin/bash", "-ec"]
HEALTHCHECK NONE

FROM first AS unused
LABEL leaked=yes

FROM FIRST
CMD echo $A
ENTRYPOINT ["/init", "$A"]
`})
	p.opts.From = baseImage(t, testimage.Options{Env: []string{"PATH=/bin"}, Cmd: []string{"sh"}})
	p.equal("config", p.build().image.Config.Config, ocispec.ImageConfig{
		Env:          []string{"PATH=/opt/kit/bin:/bin", "A=2", "MOTTO=a b=c $d", "B=1", "OLD=style value"},
		Labels:       map[string]string{"version": "2", "with space": "$A", ocispec.AnnotationAuthors: "someone"},
		ExposedPorts: map[string]struct{}{"80/tcp": {}, "53/udp": {}, "7000/tcp": {}, "7001/tcp": {}},
		User:         "app:staff", WorkingDir: "/tmp/2",
		Cmd: []string{"/bin/bash", "-ec", "echo $A"}, Entrypoint: []string{"/init", "$A"},
	})
	p.write("Dockerfile", "FROM base\nENTRYPOINT serve")
	p.equal("ENTRYPOINT clears an inherited CMD", p.build().image.Config.Config,
		ocispec.ImageConfig{Env: []string{"PATH=/bin"}, Entrypoint: []string{"/bin/sh", "-c", "serve"}})
}

func TestArgScope(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `ARG GLOBAL=g
ARG DERIVED=$GLOBAL-$TARGETOS HIDDEN=h
FROM base AS first
RUN one
ARG DERIVED GIVEN=default UNSET TARGETARCH
ARG SHADOWED=arg
ENV SHADOWED=env
RUN two
FROM first AS child
RUN three
FROM base
RUN --mount=from=child,target=/x four
`})
	p.opts.BuildArgs = map[string]string{"GLOBAL": "G", "GIVEN": "given", "TYPO": "x"}
	built := p.build()
	declared := []string{pathVariable, "DERIVED=G-linux", "GIVEN=given", "TARGETARCH=" + runtime.GOARCH, "SHADOWED=env"}
	for i, want := range [][]string{{pathVariable}, declared, declared, {pathVariable}} {
		p.equal(fmt.Sprint("the environment of step ", i+1), p.jobs[i].command.Env, want)
	}
	p.equal("the image's environment", built.image.Config.Config.Env, []string{pathVariable})
	if log := p.log.String(); !strings.Contains(log, "TYPO is not used") || strings.Count(log, "is not used") != 1 {
		t.Errorf("want a warning of TYPO alone:\n%s", log)
	}

	p.opts.BuildArgs["https_proxy"] = "http://localhost:1"
	p.equal("the key with a proxy", p.build().key, built.key)
	p.opts.NoCache = true
	p.build()
	p.equal("the environment with a proxy", p.jobs[0].command.Env, []string{pathVariable, "HTTPS_PROXY=http://localhost:1", "https_proxy=http://localhost:1"})
}

func TestRunCommands(t *testing.T) {
	for instructions, want := range map[string][]string{
		"RUN echo $A \\\n  # comment\n  b":        {"/bin/sh", "-c", "echo $A   b"},
		`RUN ["echo", "$A"]`:                      {"echo", "$A"},
		"SHELL [\"bash\", \"-c\"]\nRUN a":         {"bash", "-c", "a"},
		"RUN <<-EOF\n\ta $B\n\tc\n\tEOF":          {"/bin/sh", "-c", "a $B\nc\n"},
		"RUN <<A cat && <<'B' cat\n1\nA\n2\nB":    {"/bin/sh", "-c", "<<A cat && <<'B' cat\n1\nA\n2\nB"},
		"RUN <<EOF\r\n#!/bin/awk\r\nx\r\nEOF\r\n": {"/dev/pipes/EOF"},
	} {
		p := newProject(t, tree{"Dockerfile": "\ufeffFROM base\n" + instructions})
		p.build()
		p.equal(instructions, p.jobs[0].command.Argv, want)
		if len(want) == 1 {
			p.equal("the script", string(p.jobs[0].mounts[0].Data), "#!/bin/awk\nx\n")
		}
	}
}

func TestRunMounts(t *testing.T) {
	p := newProject(t, tree{"src/a": "A", "[x]": "X", "src/hidden": "", ".dockerignore": "src/hidden", "Dockerfile": `FROM base AS tools
RUN make tool T
FROM base
WORKDIR /tmp
RUN --network=none --mount=type=tmpfs,target=src/t,size=1m --mount=source=src,target=src,rw --mount=source=[x],target=/x \
    --mount=from=tools,source=tool,target=/tool --mount=type=secret,id=file,uid=7 --mount=type=secret,id=var,env=TOKEN \
    --mount=type=secret,id=absent true
`})
	p.opts.Secrets = map[string][]byte{"file": []byte("file-secret"), "var": []byte("variable-secret")}
	var drive string
	p.onRun = func(j job) {
		if j.project != "" {
			testimage.Fsck(t, j.project)
			drive = testimage.Debugfs(t, j.project, "cat /0/a", "cat /1", "cat /2", "ls /0")
		}
	}
	p.build()
	last := p.jobs[1]
	p.equal("mounts", last.mounts, []wire.Mount{
		{Target: "/run/secrets/file", File: true, Data: []byte("file-secret"), ReadOnly: true, UID: 7, Mode: 0o400},
		{Target: "/tmp/src", Device: boot.ProjectDevice, Source: "/0", Overlay: true},
		{Target: "/tmp/src/t", Size: 1 << 20},
		{Target: "/tool", Device: boot.ProjectDevice, Source: "/2", ReadOnly: true},
		{Target: "/x", Device: boot.ProjectDevice, Source: "/1", ReadOnly: true},
	})
	p.equal("the environment", last.command.Env, []string{pathVariable, "TOKEN=variable-secret"})
	p.equal("offline", []bool{p.jobs[0].offline, last.offline}, []bool{false, true})
	if !strings.Contains(drive, "/0/a\nA") || !strings.Contains(drive, "/1\nX") || !strings.Contains(drive, "/2\nT") || strings.Contains(drive, "hidden") {
		t.Errorf("the project drive holds:\n%s", drive)
	}
	p.write("src/a", "changed")
	p.equal("reasons", p.build().reasons(), []string{"cached", "cached", "file src/a changed"})
}

func TestOnlyNeededStagesAreBuilt(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `FROM base AS build
RUN make out built
FROM oci:missing AS other
RUN fail
FROM base AS final
COPY --from=build /out /app
`})
	p.equal("files", p.build().files, tree{"app": file + "built"})
	p.opts.Target = "Build"
	p.equal("files of the target", p.build().files, tree{"out": file + "built"})
	p.opts.Target = "biuld"
	p.refused(ErrInvalid, `no stage is named "biuld"`)
}

func TestImagePathsStartFromTheDockerfile(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "ARG TAG=latest\nFROM --platform=$BUILDPLATFORM oci:layout:$TAG"})
	layout := strings.TrimSuffix(strings.TrimPrefix(p.opts.From, "oci:"), ":latest")
	p.must(os.CopyFS(filepath.Join(p.dir, "layout"), os.DirFS(layout)))
	p.opts.From = ""
	p.equal("layers", len(p.build().image.Layers), 1)
}

func TestDockerOnlySettingsOfTheBase(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\nRUN a"})
	base := func(settings string) {
		img, err := image.New(ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}}, nil)
		p.must(err)
		img.RawConfig = []byte(strings.Replace(string(img.RawConfig), `"config":{}`, `"config":{`+settings+`}`, 1))
		p.opts.From = "oci:" + t.TempDir() + ":latest"
		_, err = image.Write(t.Context(), p.opts.From, img)
		p.must(err)
	}
	base(`"Shell":["zsh","-c"]`)
	p.build()
	p.equal("argv", p.jobs[0].command.Argv, []string{"zsh", "-c", "a"})
	base(`"OnBuild":["RUN x"]`)
	built := p.build()
	p.equal("the steps", []string{built.results[0].Instruction, built.results[1].Instruction}, []string{"ONBUILD RUN x", "RUN a"})
	settings, err := built.image.Settings()
	p.must(err)
	p.equal("the triggers that are left", settings.OnBuild, []string(nil))
	base(`"OnBuild":["FROM x"]`)
	p.refused(ErrInvalid, "Dockerfile:1: its base has ONBUILD FROM x")
}

var mistakes = map[string]string{
	"COPY --from=file:///images/base a /":          "file:// names no container image",
	"COPY --from=./dir a /":                        "a path needs its kind",
	"RUN --device=gpu,required a":                  "no device of the host's",
	"RUN [\"a\", \"\\u0000\"]":                     "NUL character",
	"ADD a\x00 /":                                  "NUL character",
	"COPY <<E /a\x00\nE":                           "NUL character",
	"WORKDIR /a\x00":                               "NUL character",
	"RUN --mount=source=a\x00,target=/x a":         "NUL character",
	"RUN --mount=type=tmpfs,target=/a\x00 a":       "NUL character",
	"FROM --platform=windows/amd64 base":           "a microVM runs Linux",
	"COPY --from=$NOWHERE /a /a":                   "names no stage or image",
	"COPY --from=one [a /":                         "not a valid pattern",
	"COPY --from=one --exclude=[ a /":              "not a valid pattern",
	"COPY --chmod=999 $ANY /":                      "is not a mode",
	"EXPOSE $ANY zero":                             "is not a port",
	"ENV A=$ANY B=${C":                             "failed to process",
	"RUN --mount=type=ssh,source=x a":              "write id=x",
	"STOPSIGNAL SIGNOPE":                           "is not a signal",
	"ADD --checksum=xyz https://localhost/r.git /": "not a commit's hash",
	"ADD https://localhost/r.git#--all /":          "cannot name a branch",
	"ADD https://localhost/r.git?colour=red /":     "unexpected query",
	"ADD http:// /":                                "is not a URL",
	"COPY git@localhost:r.git /":                   "use ADD",
	"USER\u00a0app":                                "no-break space",
	"```":                                          "Markdown fence",
	"FROM base two":                                "write it like FROM IMAGE",
	"COPPY a b":                                    "did you mean COPY",
	"RUN":                                          "needs a command",
	"RUN --privileged a":                           "--privileged",
	"RUN --network=host a":                         "--network=host is not supported",
	"RUN --mount=type=cahce,target=/x a":           "did you mean cache",
	"RUN --mount=type=cache a":                     "needs a target",
	"RUN --mount=target=/ a":                       "cannot cover /",
	"RUN <<EOF\nEOF ":                              "no spaces around it",
	"ADD --checksum=sha256:00 http://localhost/ /": "64 lower-case hex digits",
	"COPY --from=two a /":                          "does not name an earlier stage",
	"COPY --from=7 a /":                            "does not name an earlier stage",
	"COPY missing /":                               "missing not found",
	"COPY a":                                       "at least two arguments",
	"EXPOSE http":                                  "is not a port",
	"ENV A=${B":                                    "failed to process",
	"SHELL bash":                                   "JSON",
	"FROM --platform=linux/s390x base":             "linux/s390x is not supported",
}

func TestMistakesNameTheirLine(t *testing.T) {
	p := newProject(t, nil)
	for instruction, want := range mistakes {
		p.write("Dockerfile", "FROM base AS one\n\nFROM base AS two\n"+instruction+"\n")
		p.refused(ErrInvalid, "Dockerfile:4: ", want)
		// Lint sees into a local image, and not into a registry's.
		for _, opts := range []Options{p.opts, {File: p.opts.File}} {
			if _, err := Lint(opts); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), "Dockerfile:4: ") {
				t.Errorf("Lint(%q) from %q = %v", instruction, opts.From, err)
			}
		}
	}
	for text, want := range map[string]string{
		"":                              "no instructions",
		"ARG A":                         "no FROM",
		"RUN a\nFROM base":              "Dockerfile:1: only ARG",
		"# syntax=other/frontend\nFROM": "Dockerfile:1: the frontend other/frontend",
		"FROM $UNSET\nFROM base\nCOPY --from=0 a /":            "Dockerfile:1: $UNSET is empty",
		"FROM base AS a\nONBUILD COPPY a b\nFROM a":            "Dockerfile:3: its base has ONBUILD COPPY a b: unknown instruction",
		"FROM base\nRUN --mount=type=ssh,required a":           "pass --ssh default",
		"FROM base\nRUN --mount=type=secret,id=key,required a": "pass --secret id=key,src=FILE",
	} {
		p.write("Dockerfile", text)
		p.refused(ErrInvalid, want)
	}
}

func TestLintNeedsNoImageSecretOrNetwork(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `FROM oci:missing
COPY $FROM_THE_BASE/a /
ENV DIR=$HOME
WORKDIR $DIR
RUN --mount=target=. --mount=type=secret,id=key,required a
COPY --from=oci:missing /x /y
ADD http://localhost:1/ /x
`})
	found, err := Lint(Options{File: p.opts.File})
	p.must(err)
	if len(found.Warnings) != 1 || !strings.Contains(found.Warnings[0], "Dockerfile:2: this line cannot be checked") {
		t.Errorf("warnings: %q", found.Warnings)
	}
}

func FuzzPlan(f *testing.F) {
	for instruction := range mistakes {
		f.Add("FROM a AS one\n" + instruction)
	}
	f.Add("ARG A=b\nFROM $A AS x\nRUN <<E\n#!a\nE\nFROM x\nCOPY --from=x <<E /\n${A#b}\nE\nEXPOSE 1-3")
	file := filepath.Join(f.TempDir(), "Dockerfile")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(file, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		if _, err := Lint(Options{File: file}); err != nil && (!errors.Is(err, ErrInvalid) || !strings.HasPrefix(err.Error(), file)) {
			t.Fatalf("an error with no place or kind: %v", err)
		}
	})
}

package dockerfile

import (
	"io/fs"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/rootfs"
)

func TestSourceDateEpoch(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "ARG SOURCE_DATE_EPOCH=1600000000\nFROM base\nWORKDIR /app\nARG SOURCE_DATE_EPOCH\nRUN make seen [$SOURCE_DATE_EPOCH]"})
	for _, c := range []struct {
		args map[string]string
		seen string
		time int64
	}{
		{nil, "[1600000000]", 1600000000},
		{map[string]string{argEpoch: "1700000000"}, "[1700000000]", 1700000000},
		{map[string]string{argEpoch: "context"}, "[]", 946684800},
	} {
		p.opts.BuildArgs = c.args
		p.equal("what a step sees", p.build().files["seen"], file+c.seen)
		b, err := Plan(t.Context(), p.opts)
		p.must(err)
		built, _, err := b.Run(t.Context())
		p.must(err)
		files, err := rootfs.Load(t.Context(), t.TempDir(), rootfs.Layers(built.Layers))
		p.must(err)
		info, err := fs.Stat(files, "app")
		p.must(err)
		p.equal("the directory's time", info.ModTime().Unix(), c.time)
		files.Close()
		p.must(b.Close())
	}
	p.opts.BuildArgs = map[string]string{argEpoch: "yesterday"}
	p.refused(ErrInvalid, "seconds since 1970")
}

func TestAHostNameForStepsGetsAWarning(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base"})
	found, err := Lint(Options{File: p.opts.File, BuildArgs: map[string]string{argHostname: "box"}})
	if err != nil || len(found.Warnings) != 1 || !strings.Contains(found.Warnings[0], argHostname+" is not supported") {
		t.Errorf("%v, with the warnings %q", err, found.Warnings)
	}
}

package recipe_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sbxkit/sbxkit/builder/recipe"
)

const full = `name: chromium
from: debian:bookworm-slim
cpus: 2
memory: 1GiB
disk: 8GiB
shm: 256MiB
cpu_template: t2cl
user: browser
workdir: /home/browser/
env: {LANG: C.UTF-8, VERSION: 1.10, MOTTO: "a b=c $d"}
network: [public, "host.sbx.internal:3142"]
allow: ["*.example.test:443"]
start: chromium --headless
ready: {http: "http://127.0.0.1:9222/json/version", timeout: 3m}
warmup: ./warmup.sh
on_restore: [/opt/rekey, 1]
check: {run: /opt/smoke-test, user: root, timeout: 90s}
cpu_models: [6/106, 6/85/7, 0xD0C]
`

// inTemplateDir makes a template's directory the current one.
func inTemplateDir(t testing.TB) {
	t.Helper()
	root := t.TempDir()
	for name, text := range map[string]string{
		"outside.sh":                   "echo private",
		"My Toolbox/Dockerfile":        "FROM scratch\n",
		"My Toolbox/warmup.sh":         "\ufeff#!/bin/sh\r\necho warm\r\n",
		"My Toolbox/chromium":          "wrapper",
		"My Toolbox/empty.sh":          "",
		"My Toolbox/bin/my program.sh": "\x7fELF\x00\r\n",
		"My Toolbox/cpu.json":          "\ufeff{\"cpuid_modifiers\": []}\r\n",
	} {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(filepath.Join(root, "My Toolbox"))
	if err := os.Symlink("../outside.sh", "link.sh"); err != nil {
		t.Fatal(err)
	}
}

func parse(t *testing.T, text string) *recipe.Recipe {
	t.Helper()
	r, err := recipe.Parse(recipe.FileName, []byte(text))
	if err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return r
}

func TestEveryKeyAsAnyEditorSavesIt(t *testing.T) {
	inTemplateDir(t)
	want := &recipe.Recipe{
		Path: recipe.FileName, Name: "chromium", From: "debian:bookworm-slim", FromLine: 2,
		CPUs: 2, Memory: 1 << 30, Disk: 8 << 30, Shm: 256 << 20, CPUTemplate: "T2CL", CPUModels: []string{"6/106", "6/85/7", "0xd0c"},
		User: "browser", Workdir: "/home/browser", Env: []string{"LANG=C.UTF-8", "VERSION=1.10", "MOTTO=a b=c $d"},
		Network:   recipe.Network{Public: true, Allow: []string{"host.sbx.internal:3142"}},
		Allow:     []string{"*.example.test:443"},
		Start:     &recipe.Command{Shell: "chromium --headless", Line: 13},
		Ready:     &recipe.Ready{HTTP: "http://127.0.0.1:9222/json/version", Timeout: 3 * time.Minute},
		Warmup:    &recipe.Command{Script: &recipe.Script{Name: "./warmup.sh", Data: []byte("#!/bin/sh\necho warm\n")}, Timeout: 30 * time.Minute, Line: 15},
		OnRestore: &recipe.Command{Argv: []string{"/opt/rekey", "1"}, Timeout: time.Minute, Line: 16},
		Check:     &recipe.Command{Shell: "/opt/smoke-test", User: "root", Timeout: 90 * time.Second, Line: 17},
	}
	for _, edit := range [][2]string{
		{"", ""}, {"\n", "\r\n"}, {"name: chromium", "\ufeffName: Chromium"}, {"on_restore", "onRestore"},
		{"1GiB", "1G"}, {"1GiB", "1GB"}, {"1GiB", "1gib"}, {"1GiB", "1024 MiB"}, {"3m", "3 min"}, {"http://127", "127"},
	} {
		got := parse(t, strings.ReplaceAll(full, edit[0], edit[1]))
		if diff := cmp.Diff(want, got, cmpopts.IgnoreFields(recipe.Recipe{}, "Text")); diff != "" {
			t.Errorf("with %q for %q:\n%s", edit[1], edit[0], diff)
		}
	}
}

func TestDefaults(t *testing.T) {
	inTemplateDir(t)
	text := "dockerfile: dockerfile\n"
	want := &recipe.Recipe{
		Path: recipe.FileName, Text: text, Name: "my-toolbox", Dockerfile: "Dockerfile", Context: ".",
		CPUs: 1, Memory: 1 << 30, Disk: 8 << 30, Shm: 512 << 20, Network: recipe.Network{Public: true},
	}
	if diff := cmp.Diff(want, parse(t, text)); diff != "" {
		t.Error(diff)
	}
}

func TestCommandStrings(t *testing.T) {
	inTemplateDir(t)
	warm := []byte("#!/bin/sh\necho warm\n")
	for line, want := range map[string]recipe.Command{
		"image":               {Image: true},
		"warmup.sh":           {Script: &recipe.Script{Name: "warmup.sh", Data: warm}},
		`.\WarmUp.sh`:         {Script: &recipe.Script{Name: `.\WarmUp.sh`, Data: warm}},
		"./warmup.sh -v $X":   {Script: &recipe.Script{Name: "./warmup.sh", Data: warm, Rest: "-v $X"}},
		"empty.sh":            {Script: &recipe.Script{Name: "empty.sh", Data: []byte{}}},
		"bin/my program.sh":   {Script: &recipe.Script{Name: "bin/my program.sh", Data: []byte("\x7fELF\x00\r\n")}},
		"chromium --headless": {Shell: "chromium --headless"},
		"/bin/sh":             {Shell: "/bin/sh"},
		". /etc/profile":      {Shell: ". /etc/profile"},
		"./server":            {Shell: "./server"},
	} {
		want.Line = 2
		if diff := cmp.Diff(&want, parse(t, "from: x\nstart: "+line).Start); diff != "" {
			t.Errorf("%s:\n%s", line, diff)
		}
	}
}

func TestWarnings(t *testing.T) {
	inTemplateDir(t)
	for line, want := range map[string]string{
		"warmup: ./wramup.sh":      "template.yaml:2: warmup: ./wramup.sh is not beside the recipe",
		"check: [echo a, echo b]":  `"echo a" is taken as a program's name`,
		"check: ls\u00a0-l":        `the shell takes "\u00a0" for neither`,
		"start: httpd -f -p 12345": `with no "ready"`,
	} {
		if got := parse(t, "from: x\n"+line).Warnings; len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

// valid recipes pass the parser and the schema.
var valid = []string{
	full,
	"dockerfile: Dockerfile\ncontext: bin\ntarget: final\nargs: {A: 1, B: }",
	"from: x\nenv: [A=b=c, D=]\nuser: 1000\nnetwork: none\nallow: example.test",
	"from: x\ncpu_template: cpu.json\nmemory: 1.1g\nnetwork: []",
	"from: x\nstart: {run: image, user: 'www:www'}\nready: 80\ncheck: true",
	"base: terminal:1\nwarmup: pip install x",
	"from: x\nready: https://localhost/health",
	"from: x\nready: [test, -e, /tmp/up]",
	"from: x\nready: {tcp: 'localhost:80', command: {run: warmup.sh, timeout: 1m30s}}",
}

// broken lines follow "from: x". The schema cannot see the mistakes marked deep.
var broken = []struct {
	line, want string
	deep       bool
}{
	{line: "warmpu: ./warmup.sh", want: `unknown key "warmpu": did you mean "warmup"?`},
	{line: "dockerfile: Dockerfile", want: `dockerfile: "from" is set too, on line 1`},
	{line: "target: final", want: `target: it has no effect without "dockerfile"`},
	{line: "name: my tools", want: `like "my-tools"`},
	{line: "cpus: 33", want: `cpus: "33" is not a whole number from 1 to 32`},
	{line: "cpus: 0.5", want: `not a whole number`},
	{line: "memory: 2", want: `memory: "2" has no unit: write 2GiB`},
	{line: "memory: 1,5G", want: `is not a size`},
	{line: "memory: 64MiB", want: `64 MiB is out of range: want 128 MiB to 256 GiB`, deep: true},
	{line: "disk: 2TiB", want: `out of range`, deep: true},
	{line: "shm: 2GiB", want: `shm: 2 GiB is more than the guest's memory of 1 GiB`, deep: true},
	{line: "cpu_models: [Ice Lake]", want: `like 6/106`, deep: true},
	{line: "cpu_models: [6/106]", want: `no effect without "cpu_template"`, deep: true},
	{line: "cpu_template: T3", want: `nor one of C3, T2`, deep: true},
	{line: "cpu_template: warmup.sh", want: `is not a JSON object`, deep: true},
	{line: "user: 'a:'", want: `is not a user`},
	{line: "workdir: app", want: `write /app`},
	{line: "env: [TOKEN]", want: `"TOKEN" has no value`},
	{line: "env: {A=b: c}", want: `cannot be set as a variable`},
	{line: "env: {A: [b]}", want: `env.A: want a single value, not a list`},
	{line: "network: host", want: `"host" is not a setting`},
	{line: "allow: ['example.test:99999']", want: `allow: allowlist entry "example.test:99999"`, deep: true},
	{line: "network: [none]", want: `cannot be part of a list`, deep: true},
	{line: "start: {run: x, timeout: 1m}", want: `set one under "ready"`},
	{line: "ready: {timeout: 1m}", want: `there is nothing to wait for`},
	{line: "ready: {tcp: 65536}", want: `is not a port`},
	{line: "ready: {tcp: 80, timeout: 30}", want: `ready.timeout: "30" has no unit`},
	{line: "ready: {htpp: x}", want: `did you mean "http"?`},
	{line: "ready: {http: /health}", want: `has no host`, deep: true},
	{line: "ready: http://example.test/", want: `"example.test" is not the guest`, deep: true},
	{line: "warmup: []", want: `the command is empty`},
	{line: "warmup: ' '", want: `the command is empty`},
	{line: "warmup: ../outside.sh", want: `outside the recipe's directory`, deep: true},
	{line: "warmup: link.sh", want: `outside the recipe's directory`, deep: true},
	{line: "check: {user: root}", want: `check: "run" is missing`},
	{line: "check: {run: x, timeout: 0s}", want: `must be more than zero`, deep: true},
}

func TestMistakesHaveTheirLine(t *testing.T) {
	inTemplateDir(t)
	for _, c := range broken {
		_, err := recipe.Parse(recipe.FileName, []byte("from: x\n"+c.line))
		if !errors.Is(err, recipe.ErrInvalid) || !strings.HasPrefix(err.Error(), "template.yaml:2: ") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s:\n got %v\nwant line 2 and %s", c.line, err, c.want)
		}
	}
}

func TestLoad(t *testing.T) {
	inTemplateDir(t)
	for path, want := range map[string]string{
		".":          "holds no template.yaml",
		"missing":    "missing does not exist",
		"Dockerfile": `that holds "dockerfile: Dockerfile"`,
		"empty.sh":   "names no image",
	} {
		if _, err := recipe.Load(path); !errors.Is(err, recipe.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", path, err, want)
		}
	}
	if err := os.WriteFile("bin/Template.YML", []byte("dockerfile: ../Dockerfile"), 0o644); err != nil {
		t.Fatal(err)
	}
	if r, err := recipe.Load("bin"); err != nil || r.Name != "bin" || r.Dockerfile != "Dockerfile" || r.Context != "bin" {
		t.Errorf("got %+v, %v", r, err)
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range valid {
		f.Add(text)
	}
	for _, c := range broken {
		f.Add("from: x\n" + c.line)
	}
	f.Add("from: x\nenv: &a {A: *a}\nwarmup: &b [*b]")
	path := filepath.Join(f.TempDir(), recipe.FileName)
	f.Fuzz(func(t *testing.T, text string) {
		r, err := recipe.Parse(path, []byte(text))
		if err != nil {
			if !errors.Is(err, recipe.ErrInvalid) || !strings.HasPrefix(err.Error(), path) {
				t.Fatalf("the error has no place: %v", err)
			}
			return
		}
		if r.Name == "" || r.Base == "" && ((r.From == "") == (r.Dockerfile == "") || r.CPUs < 1) || r.Memory%(1<<20) != 0 || r.Shm > r.Memory {
			t.Fatalf("accepted %+v", r)
		}
		for _, c := range []*recipe.Command{r.Warmup, r.OnRestore, r.Check} {
			if c != nil && (c.String() == "" || c.Timeout <= 0) {
				t.Fatalf("accepted the command %+v", c)
			}
		}
	})
}

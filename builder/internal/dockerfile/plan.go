package dockerfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

// maxSettings leaves the rest of a template's config some room under its limit.
const maxSettings = 1000 << 10

// plan is what it takes to make the target.
type plan struct {
	steps                []*step // each after all that it needs
	target               *stage
	baseName, baseDigest string
	warnings             []string
}

// imageOpener opens an image. Lint's returns nil for one that it cannot see.
type imageOpener func(name string, opts image.Options) (*image.Image, error)

// planner evaluates the stages of a Dockerfile, each at most once.
type planner struct {
	plan
	*syntax
	opts Options
	open imageOpener
	// linting says that the flags of the build, such as its secrets, are not known.
	linting bool

	// global holds the ARGs before the first FROM.
	global   *stage
	declared map[string]bool // by some ARG
	// root is the stage whose FROM names the target's base image.
	root int
	// replaced is that image's name, unless it is scratch.
	replaced string
	planned  map[int]*stage
	images   map[string]*stage
	spent    budget
	// epoch is SOURCE_DATE_EPOCH, or the zero time.
	epoch time.Time
}

func planFile(opts Options, open imageOpener, linting bool) (*plan, error) {
	text, err := readText(opts.File)
	if err != nil {
		return nil, invalid(err)
	}
	parsed, err := parse(opts.File, text)
	if err != nil {
		return nil, err
	}
	p := &planner{syntax: parsed, opts: opts, open: open, linting: linting, global: &stage{},
		declared: map[string]bool{}, planned: map[int]*stage{}, images: map[string]*stage{}}
	p.warnings = parsed.notes
	target, err := p.findTarget()
	if err != nil {
		return nil, p.at(nil).locate(err)
	}
	if err := p.declareGlobals(target); err != nil {
		return nil, err
	}
	if err := p.readBuiltInArgs(); err != nil {
		return nil, p.at(nil).locate(err)
	}
	if err := p.findRoot(target); err != nil {
		return nil, err
	}
	if p.target, err = p.stage(target); err != nil {
		return nil, err
	}
	if settings, _ := json.Marshal(p.target.config); len(settings) > maxSettings {
		return nil, p.at(p.stages[target].Location).locate(
			invalidf("the stage's variables, labels and other settings are over the limit of %d KiB: keep large values in files", maxSettings>>10))
	}
	for _, name := range slices.Sorted(maps.Keys(opts.BuildArgs)) {
		if !p.declared[name] && !isProxyVariable(name) && !slices.Contains(builtInArgs, name) {
			p.warnings = append(p.warnings, fmt.Sprintf("the build argument %s is not used: no stage that is built has ARG %[1]s", name))
		}
	}
	return &p.plan, errors.Join(p.violations...)
}

func (p *plan) warn(at position, format string, args ...any) {
	p.warnings = append(p.warnings, fmt.Sprintf("%s: %s", at, fmt.Sprintf(format, args...)))
}

func (p *planner) findTarget() (int, error) {
	if p.opts.Target == "" {
		return len(p.stages) - 1, nil
	}
	if target := p.stageNamed(p.opts.Target, len(p.stages)); target >= 0 {
		return target, nil
	}
	var names []string
	for _, stage := range p.stages {
		if stage.Name != "" {
			names = append(names, stage.Name)
		}
	}
	return 0, invalidf("no stage is named %q: add AS %[1]s to a FROM, or choose from %.20q", p.opts.Target, names)
}

func (p *planner) declareGlobals(target int) error {
	defaults := variables{"TARGETSTAGE=" + cmp.Or(p.stages[target].Name, "default")}
	for _, prefix := range []string{"BUILD", "TARGET"} {
		defaults = append(defaults, prefix+"PLATFORM="+hostPlatform, prefix+"OS=linux", prefix+"OSVERSION=", prefix+"ARCH="+runtime.GOARCH, prefix+"VARIANT=")
	}
	for _, name := range defaults.Keys() {
		if value, given := p.opts.BuildArgs[name]; given {
			defaults, p.declared[name] = defaults.with(name, value), true
		}
	}
	p.global.variables = defaults
	for _, arg := range p.globals {
		if err := p.declare(p.global, arg); err != nil {
			return p.at(arg.Location()).locate(invalid(err))
		}
	}
	return nil
}

// stage plans a stage, after those that it needs.
func (p *planner) stage(index int) (*stage, error) {
	if s, ok := p.planned[index]; ok {
		return s, nil
	}
	source := p.stages[index]
	base, err := p.start(index)
	if err == nil {
		err = invalid(p.spent.spend(base.size()))
	}
	if err != nil {
		return nil, p.at(source.Location).locate(err)
	}
	s := base.derive(cmp.Or(source.Name, strconv.Itoa(index)))
	s.index = index
	if _, replaced := p.opts.Contexts[source.Name]; !replaced {
		if err := p.runTriggers(s, base.config.OnBuild); err != nil {
			return nil, p.at(source.Location).locate(err)
		}
		for _, command := range source.Commands {
			if err := p.evaluate(s, command); err != nil {
				return nil, p.at(command.Location()).locate(err)
			}
		}
	}
	p.planned[index] = s
	return s, nil
}

func (p *planner) evaluate(s *stage, command instructions.Command) error {
	err := p.apply(s, command)
	if err == nil && s.files.depth > rootfs.MaxLayers {
		return invalidf("the stage is over the limit of %d layers: join some steps", rootfs.MaxLayers)
	}
	return p.unlessUnknown(p.at(command.Location()), err)
}

// unlessUnknown makes a warning of an error that may rest on an image that lint cannot see.
func (p *plan) unlessUnknown(at position, err error) error {
	if err == nil || !strings.Contains(err.Error(), unknown) {
		return err
	}
	p.warn(at, "this line cannot be checked without the base image: it uses a variable that the Dockerfile does not set")
	return nil
}

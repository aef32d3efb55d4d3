package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/registry/image"
)

const (
	scratch      = "scratch"
	hostPlatform = "linux/" + runtime.GOARCH
)

// plan is what it takes to make the target.
type plan struct {
	steps                []*step // each after all that it needs
	target               *stage
	baseName, baseDigest string
	unusedArgs           []string
}

// imageOpener opens an image, with relative paths starting from baseDir.
type imageOpener func(name, baseDir string) (*image.Image, error)

// planner evaluates the stages of a Dockerfile, each at most once.
type planner struct {
	plan
	*syntax
	opts Options
	// open is nil when linting: every image then looks empty.
	open imageOpener

	globals  variables
	declared map[string]bool // by some ARG
	// root is the stage whose FROM names the target's base image.
	root int
	// replaced is that image's name, unless it is scratch.
	replaced string
	planned  map[int]*stage
	images   map[string]*stage
	spent    budget
	// uncertain says that the current instruction may rest on a setting of the
	// base image. Lint does not see those, and so reports no error in it.
	uncertain bool
}

func planFile(opts Options, open imageOpener) (*plan, error) {
	text, err := readText(opts.File)
	if err != nil {
		return nil, invalid(err)
	}
	parsed, err := parse(opts.File, text)
	if err != nil {
		return nil, err
	}
	p := &planner{syntax: parsed, opts: opts, open: open,
		declared: map[string]bool{}, planned: map[int]*stage{}, images: map[string]*stage{}}
	target := len(p.stages) - 1
	if opts.Target != "" {
		if target = p.stageNamed(opts.Target); target < 0 {
			return nil, p.at(nil).locate(invalidf("no stage is named %q", opts.Target))
		}
	}
	if err := p.declareGlobals(target); err != nil {
		return nil, err
	}
	if err := p.findRoot(target); err != nil {
		return nil, err
	}
	if p.target, err = p.stage(target); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(opts.BuildArgs)) {
		if !p.declared[name] && !isProxyVariable(name) {
			p.unusedArgs = append(p.unusedArgs, name)
		}
	}
	return &p.plan, nil
}

func (p *planner) declareGlobals(target int) error {
	for _, prefix := range []string{"BUILD", "TARGET"} {
		p.globals = append(p.globals, prefix+"PLATFORM="+hostPlatform, prefix+"OS=linux", prefix+"ARCH="+runtime.GOARCH, prefix+"VARIANT=")
	}
	p.globals = p.globals.with("TARGETSTAGE", cmp.Or(p.stages[target].Name, "default"))
	for _, arg := range p.syntax.globals {
		var err error
		if p.globals, err = p.declare(arg, p.globals); err != nil {
			return p.at(arg.Location()).locate(invalid(err))
		}
	}
	return nil
}

// base returns what a stage's FROM names: an earlier stage, or -1 and an image.
func (p *planner) base(index int) (int, string, error) {
	from := p.stages[index]
	name, err := p.expander(p.globals)(from.BaseName)
	if err != nil {
		return 0, "", p.at(from.Location).locate(invalid(err))
	}
	if earlier := p.stageNamed(name); earlier >= 0 && earlier < index {
		return earlier, name, nil
	}
	return -1, name, nil
}

func (p *planner) findRoot(target int) (err error) {
	for next := target; next >= 0 && err == nil; {
		p.root = next
		next, p.baseName, err = p.base(next)
	}
	if p.baseName != scratch {
		p.replaced = p.baseName
	}
	p.baseName = cmp.Or(p.opts.From, p.baseName)
	return err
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
	for _, command := range source.Commands {
		p.uncertain = s.uncertain && strings.Contains(fmt.Sprint(command), "$")
		if err := p.apply(s, command); err != nil && (p.open != nil || !p.uncertain || errors.Is(err, errExpanded)) {
			return nil, p.at(command.Location()).locate(err)
		}
		s.uncertain = s.uncertain || p.uncertain
	}
	p.planned[index] = s
	return s, nil
}

// start returns the stage or image that a stage starts from.
func (p *planner) start(index int) (*stage, error) {
	platform, err := p.expander(p.globals)(p.stages[index].Platform)
	if err != nil {
		return nil, invalid(err)
	}
	if !isHostPlatform(platform) {
		return nil, invalidf("--platform=%s is not supported: this machine builds %s only", platform, hostPlatform)
	}
	earlier, name, err := p.base(index)
	switch {
	case err != nil:
		return nil, err
	case earlier >= 0:
		return p.stage(earlier)
	}
	dir := filepath.Dir(p.file)
	if p.opts.From != "" && (index == p.root || name != "" && name == p.replaced) {
		name, dir = p.opts.From, ""
	}
	if name == "" {
		return nil, invalidf("%s is empty: give the ARG a default before the first FROM, or pass --build-arg", p.stages[index].BaseName)
	}
	base, err := p.image(name, dir)
	if err != nil {
		return nil, err
	}
	if len(base.config.OnBuild) > 0 {
		return nil, invalidf("%s has ONBUILD triggers, which are not supported: %s", name, strings.Join(base.config.OnBuild, "; "))
	}
	if index == p.root {
		p.baseDigest = base.digest
	}
	return base, nil
}

func isHostPlatform(platform string) bool {
	arch := strings.TrimPrefix(strings.ToLower(platform), "linux/")
	aliases := map[string]string{"x86_64": "amd64", "amd64/v1": "amd64", "aarch64": "arm64", "arm64/v8": "arm64"}
	return slices.Contains([]string{"", "linux", runtime.GOARCH}, cmp.Or(aliases[arch], arch))
}

// source returns the stage or image that --from names in s.
func (p *planner) source(s *stage, name string) (*stage, error) {
	index, err := strconv.Atoi(name)
	if err != nil {
		if index = p.stageNamed(name); index < 0 {
			found, err := p.image(name, filepath.Dir(p.file))
			if err != nil {
				return nil, fmt.Errorf("no stage is named %s, so it was taken for an image: %w", name, err)
			}
			return found, nil
		}
	}
	if index < 0 || index >= s.index {
		return nil, invalidf("from=%s does not name an earlier stage", name)
	}
	// The other stage's instructions must not count as the current one.
	defer func(uncertain bool) { p.uncertain = uncertain }(p.uncertain)
	return p.stage(index)
}

// image presents an image as a stage with no instructions.
func (p *planner) image(name, dir string) (*stage, error) {
	if s, ok := p.images[name]; ok {
		return s, nil
	}
	if err := image.CheckName(name); err != nil {
		return nil, invalid(err)
	}
	opened := &image.Image{}
	if name != scratch && p.open != nil {
		var err error
		if opened, err = p.open(name, dir); err != nil {
			return nil, err
		}
	}
	config, err := opened.Settings()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	s := &stage{name: name, files: imageState(opened.Layers), config: config, variables: config.Env, digest: opened.Digest}
	p.images[name] = s
	return s, nil
}

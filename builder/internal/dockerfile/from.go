package dockerfile

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/registry/image"
)

const (
	scratch      = "scratch"
	hostPlatform = "linux/" + runtime.GOARCH
)

// placeholder matches a name in capitals, such as BASE_IMAGE, which no image can have.
var placeholder = regexp.MustCompile(`^[A-Z][A-Z0-9_-]*$`)

// base returns what a stage's FROM names: an earlier stage, or -1 and an image.
func (p *planner) base(index int) (int, string, error) {
	from := p.stages[index]
	if _, replaced := p.opts.Contexts[from.Name]; replaced {
		return -1, from.Name, nil
	}
	name, err := p.expander(p.global)(from.BaseName)
	if err != nil {
		return 0, "", p.at(from.Location).locate(invalid(err))
	}
	return p.stageNamed(name, index), name, nil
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

// start returns the stage or image that a stage starts from.
func (p *planner) start(index int) (base *stage, err error) {
	from := p.stages[index]
	platform, err := p.expander(p.global)(from.Platform)
	if err != nil {
		return nil, invalid(err)
	}
	wanted, err := cpuOf(platform)
	if err != nil {
		return nil, err
	}
	earlier, name, err := p.base(index)
	switch {
	case err != nil:
		return nil, err
	case earlier >= 0:
		return p.stage(earlier)
	case index == p.root && wanted.arch != runtime.GOARCH:
		return nil, invalidf("--platform=%s is not supported for the template's own image: a microVM here runs %s only, so remove the flag, or build on such a machine", platform, hostPlatform)
	case p.opts.From != "" && (index == p.root || name != "" && name == p.replaced):
		base, err = p.image(p.opts.From, "", wanted)
	case name == "":
		return nil, invalidf("%s is empty: give the ARG a default before the first FROM, or pass --build-arg", from.BaseName)
	case index == p.root && placeholder.MatchString(name) && p.opts.Contexts[name] == "":
		if !p.linting {
			return nil, invalidf("%s stands in for an image: name one, or pass --from IMAGE", name)
		}
		p.warn(p.at(from.Location), "%s stands in for an image, so the build needs --from IMAGE", name)
		base = unseenImage(name, wanted)
	default:
		base, err = p.outside(name, wanted, p.at(from.Location))
	}
	if err == nil && index == p.root {
		p.baseDigest = base.digest
	}
	return base, err
}

// cpu is an architecture as Go spells it, and a variant such as v7, which may be empty.
type cpu struct{ arch, variant string }

// cpuOf reads [linux/]ARCH[/VARIANT].
func cpuOf(platform string) (cpu, error) {
	parts := strings.Split(strings.ToLower(platform), "/")
	if parts[0] == "linux" || parts[0] == "" {
		parts = parts[1:]
	}
	if len(parts) == 0 {
		return cpu{arch: runtime.GOARCH}, nil
	}
	aliases := map[string]string{"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386", "armhf": "arm", "armel": "arm"}
	arch := cmp.Or(aliases[parts[0]], parts[0])
	if !slices.Contains([]string{"386", "amd64", "arm", "arm64", "loong64", "mips64le", "ppc64", "ppc64le", "riscv64", "s390x"}, arch) {
		return cpu{}, invalidf("--platform=%s is not supported: a microVM runs Linux, so write it like %s", platform, hostPlatform)
	}
	if len(parts) > 1 {
		return cpu{arch, "v" + strings.TrimPrefix(parts[1], "v")}, nil
	}
	return cpu{arch, map[string]string{"arm": "v7", "armhf": "v7", "armel": "v6"}[parts[0]]}, nil
}

// source returns the stage or image that --from names in s.
func (p *planner) source(s *stage, name string, at position) (*stage, error) {
	index, err := strconv.Atoi(name)
	if err != nil {
		index = p.stageNamed(name, s.index)
	}
	switch {
	case index >= 0 && index < s.index:
		return p.stage(index)
	case err == nil || p.stageNamed(name, len(p.stages)) >= 0:
		return nil, invalidf("from=%s does not name an earlier stage: put that stage above this one", name)
	}
	found, err := p.outside(name, cpu{arch: runtime.GOARCH}, at)
	if err != nil {
		return nil, fmt.Errorf("no stage is named %s, so it was taken for an image: %w", name, err)
	}
	return found, nil
}

// outside returns what a name that is no stage's stands for: a named context, or else an image.
func (p *planner) outside(name string, wanted cpu, at position) (*stage, error) {
	given := cmp.Or(p.opts.Contexts[name], p.opts.Contexts[strings.TrimSuffix(name, ":latest")])
	if given == "" {
		return p.image(name, filepath.Dir(p.file), wanted)
	}
	if layout, ok := strings.CutPrefix(given, "oci-layout://"); ok {
		return p.image("oci:"+layout, "", wanted)
	}
	if kind, _, _ := strings.Cut(given, ":"); slices.Contains([]string{"docker-image", "docker", "oci", "oci-archive", "docker-archive"}, kind) {
		return p.image(strings.TrimPrefix(given, "docker-image://"), "", wanted)
	}
	return p.directory(name, given, at), nil
}

// directory presents a named context as a stage that holds its files.
func (p *planner) directory(name, dir string, at position) *stage {
	if p.images[name] == nil {
		s := &stage{name: name, arch: runtime.GOARCH, files: imageState(nil)}
		whole := &origin{context: dir, selector: files.Selector{Pattern: "/"}}
		p.addStep(s, at, "the context "+name, copyAction{dest: "/"}, inputs{"the context": hash()}, []*origin{whole})
		p.images[name] = s
	}
	return p.images[name]
}

// image presents an image as a stage with no instructions.
func (p *planner) image(name, dir string, wanted cpu) (*stage, error) {
	key := fmt.Sprint(name, " ", wanted)
	if s, ok := p.images[key]; ok {
		return s, nil
	}
	if err := image.CheckName(name); err != nil {
		return nil, invalid(err)
	}
	s := &stage{name: name, arch: wanted.arch, files: imageState(nil)}
	if name != scratch {
		opened, err := p.open(name, image.Options{Arch: wanted.arch, Variant: wanted.variant, CacheDir: p.opts.ImageCacheDir, BaseDir: dir})
		if err != nil {
			return nil, err
		}
		if opened == nil {
			s = unseenImage(name, wanted)
		} else if s.config, err = opened.Settings(); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		} else {
			s.files, s.variables, s.digest = imageState(opened.Layers), s.config.Env, opened.Digest
		}
	}
	p.images[key] = s
	return s, nil
}

// unseenImage is what lint takes an image for that it cannot look into.
func unseenImage(name string, wanted cpu) *stage {
	s := &stage{name: name, arch: wanted.arch, files: imageState(nil), unseen: true}
	s.config.WorkingDir = "/" + unknown
	return s
}

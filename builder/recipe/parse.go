package recipe

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// parser fills in a Recipe.
type parser struct {
	*Recipe
	// nodes are the places of the keys that are set, for errors that involve two.
	nodes map[string]yamlfile.Node
}

// fields are a recipe's keys. schema.json lists the same ones.
func (p *parser) fields() yamlfile.Fields {
	return yamlfile.Fields{
		"name":         yamlfile.Value(&p.Name, parseName),
		"from":         yamlfile.Value(&p.From, nonEmpty),
		"base":         yamlfile.Value(&p.Base, nonEmpty),
		"dockerfile":   yamlfile.Value(&p.Dockerfile, p.existing(false)),
		"context":      yamlfile.Value(&p.Context, p.existing(true)),
		"target":       yamlfile.Value(&p.Target, nonEmpty),
		"args":         variables(p.setArg),
		"cpus":         yamlfile.Int(&p.CPUs, 1, maxCPUs),
		"memory":       size(&p.Memory, minMemory, maxMemory),
		"disk":         size(&p.Disk, minDisk, maxDisk),
		"shm":          size(&p.Shm, units.MiB, maxMemory),
		"cpu_template": yamlfile.Value(&p.CPUTemplate, p.parseCPUTemplate),
		"cpu_models":   yamlfile.List(&p.CPUModels, func(model *string) yamlfile.Decoder { return yamlfile.Value(model, parseCPUModel) }),
		"modules":      p.modules,
		"user":         yamlfile.Value(&p.User, parseUser),
		"workdir":      yamlfile.Value(&p.Workdir, parseWorkdir),
		"env":          variables(func(key, value string) { p.Env = append(p.Env, key+"="+value) }),
		"network":      p.network,
		"allow":        yamlfile.List(&p.Allow, func(entry *string) yamlfile.Decoder { return yamlfile.Value(entry, parseAllowed) }),
		"start":        p.start,
		"pid1":         yamlfile.Bool(&p.PID1),
		"ready":        p.ready,
		"warmup":       p.command(&p.Warmup, defaultWarmupTimeout),
		"on_restore":   p.command(&p.OnRestore, defaultOnRestoreTimeout),
		"check":        p.command(&p.Check, defaultCheckTimeout),
	}
}

func (p *parser) modules(n yamlfile.Node) error {
	var carried bool
	err := yamlfile.Bool(&carried)(n)
	p.NoModules = !carried
	return err
}

func (p *parser) decode(root yamlfile.Node) error {
	p.nodes = map[string]yamlfile.Node{}
	fields := p.fields()
	for key, decode := range fields {
		fields[key] = func(n yamlfile.Node) error {
			p.nodes[key] = n
			return decode(n)
		}
	}
	if err := fields.Decode(root); err != nil {
		return err
	}
	if from, set := p.nodes["from"]; set {
		p.FromLine = from.Line()
	}
	if base, set := p.nodes["base"]; set {
		p.FromLine, p.CPUs, p.Memory, p.Disk = base.Line(), 0, 0, 0
	}
	p.Name = cmp.Or(p.Name, nameOfDir(p.Dir()))
	p.Shm = cmp.Or(p.Shm, p.Memory/2/units.MiB*units.MiB)
	if p.Dockerfile != "" {
		p.Context = cmp.Or(p.Context, p.Dir())
	}
	if p.Start != nil && p.Ready == nil && p.Warmup == nil {
		p.warn(p.nodes["start"], `with no "ready", the snapshot does not wait for this command to finish starting`)
	}
	return p.crossCheck()
}

func (p *parser) crossCheck() error {
	for _, key := range []string{"from", "dockerfile", "cpus", "memory", "disk", "shm", "cpu_template", "modules", "pid1"} {
		if n, set := p.nodes[key]; set && p.Base != "" {
			return n.Errorf(`the template that "base" names, on line %d, has settled that: remove one of the two`, p.FromLine)
		}
	}
	switch {
	case p.From == "" && p.Dockerfile == "" && p.Base == "":
		return errors.New(`the recipe names no image: add "from: IMAGE" or "dockerfile: Dockerfile", or "base: TEMPLATE"`)
	case p.From != "" && p.Dockerfile != "":
		return p.nodes["dockerfile"].Errorf(`"from" is set too, on line %d: keep one (--from replaces a Dockerfile's base)`, p.nodes["from"].Line())
	case p.PID1 && p.Start == nil:
		return p.nodes["pid1"].Errorf(`it has no effect without "start": add "start: image" to run the image's init`)
	case len(p.CPUModels) > 0 && p.CPUTemplate == "":
		return p.nodes["cpu_models"].Errorf(`it has no effect without "cpu_template"`)
	case p.Shm > p.Memory:
		return p.nodes["shm"].Errorf("%s is more than the guest's memory of %s", units.FormatSize(p.Shm), units.FormatSize(p.Memory))
	}
	for _, key := range []string{"context", "target", "args"} {
		if n, set := p.nodes[key]; set && p.Dockerfile == "" {
			return n.Errorf(`it has no effect without "dockerfile"`)
		}
	}
	return nil
}

func (p *parser) warn(n yamlfile.Node, format string, args ...any) {
	p.Warnings = append(p.Warnings, n.Errorf(format, args...).Error())
}

func (p *parser) setArg(key, value string) {
	if p.Args == nil {
		p.Args = map[string]string{}
	}
	p.Args[key] = value
}

func nonEmpty(s string) (string, error) {
	if s = strings.TrimSpace(s); s == "" || strings.ContainsAny(s, "\x00\n") {
		return "", fmt.Errorf("want one line of text, not %.40q", s)
	}
	return s, nil
}

// parseName accepts what every store takes as the last part of a repository's name.
func parseName(s string) (string, error) {
	name := strings.ToLower(strings.TrimSpace(s))
	if clean := cleanName(name); clean != name || name == "" {
		return "", fmt.Errorf("%.80q cannot name a template: use up to 64 letters and digits with a dot, dash or underscore between them, like %q", s, cmp.Or(clean, "toolbox"))
	}
	return name, nil
}

func nameOfDir(dir string) string {
	abs, _ := filepath.Abs(dir)
	return cmp.Or(cleanName(strings.ToLower(filepath.Base(abs))), "template")
}

func cleanName(s string) string {
	var name []byte
	separated := true
	for _, c := range []byte(s[:min(len(s), 64)]) {
		switch {
		case 'a' <= c && c <= 'z' || '0' <= c && c <= '9':
			name, separated = append(name, c), false
		case separated:
		case c == '.' || c == '_':
			name, separated = append(name, c), true
		default:
			name, separated = append(name, '-'), true
		}
	}
	return strings.TrimRight(string(name), "._-")
}

// size decodes a size in a range, rounded up to the whole MiB that VMMs want.
func size(dst *int64, least, most int64) yamlfile.Decoder {
	return yamlfile.Size(dst).Then(func() error {
		if *dst < least || *dst > most {
			return fmt.Errorf("%s is out of range: want %s to %s", units.FormatSize(*dst), units.FormatSize(least), units.FormatSize(most))
		}
		*dst = (*dst + units.MiB - 1) / units.MiB * units.MiB
		return nil
	})
}

func parseUser(s string) (string, error) {
	s = strings.TrimSpace(s)
	parts := strings.Split(s, ":")
	if len(parts) > 2 || slices.Contains(parts, "") || strings.ContainsAny(s, " \t\n\x00") {
		return "", fmt.Errorf("%.40q is not a user: write NAME, UID, NAME:GROUP or UID:GID", s)
	}
	return s, nil
}

func parseWorkdir(s string) (string, error) {
	s, err := nonEmpty(s)
	if err == nil && !path.IsAbs(s) {
		err = fmt.Errorf("%q is not an absolute path: write %s", s, path.Join("/", s))
	}
	return path.Clean(s), err
}

// variables decodes a mapping, or a list of KEY=VALUE as Compose files have.
func variables(set func(key, value string)) yamlfile.Decoder {
	checked := func(key, value string) error {
		if key == "" || strings.ContainsAny(key, "= \t\n\x00") || strings.Contains(value, "\x00") {
			return fmt.Errorf(`%.40q cannot be set as a variable: write "NAME: value"`, key)
		}
		set(key, value)
		return nil
	}
	return func(n yamlfile.Node) error {
		if n.IsMap() {
			return n.Pairs(func(key string, n yamlfile.Node) error {
				value, err := n.Text()
				return cmp.Or(err, checked(key, value))
			})
		}
		return n.Items(func(n yamlfile.Node) error {
			text, err := n.Text()
			key, value, found := strings.Cut(text, "=")
			if err == nil && !found {
				err = fmt.Errorf("%.40q has no value: write NAME=value", text)
			}
			return cmp.Or(err, checked(key, value))
		})
	}
}

func (p *parser) network(n yamlfile.Node) error {
	p.Network = Network{}
	return n.Items(func(item yamlfile.Node) error {
		entry, err := item.Text()
		if err != nil {
			return err
		}
		switch strings.ToLower(strings.TrimSpace(entry)) {
		case "none", "off", "false", "no":
			if n.IsList() {
				return errors.New(`"none" cannot be part of a list: write "network: none"`)
			}
		case "public", "on", "true", "yes":
			p.Network.Public = true
		default:
			entry, err = parseAllowed(entry)
			p.Network.Allow = append(p.Network.Allow, entry)
			if err == nil && !n.IsList() && !strings.ContainsAny(entry, ".:") {
				err = fmt.Errorf("%q is not a setting: write none, public, or a list of hosts like [%s]", entry, entry)
			}
		}
		return err
	})
}

func parseAllowed(entry string) (string, error) {
	entry = strings.TrimSpace(entry)
	return entry, policy.Policy{Allow: []string{entry}}.Validate()
}

func (p *parser) parseCPUTemplate(s string) (string, error) {
	static := []string{"C3", "T2", "T2S", "T2CL", "T2A", "V1N1"}
	s = strings.TrimSpace(s)
	if name := strings.ToUpper(s); slices.Contains(static, name) {
		return name, nil
	}
	data, err := p.readBeside(s)
	switch {
	case err != nil:
		return "", err
	case data == nil:
		return "", fmt.Errorf("%.80q is neither a JSON file beside the recipe nor one of %s", s, strings.Join(static, ", "))
	}
	if err := json.Unmarshal(data, new(map[string]any)); err != nil {
		return "", fmt.Errorf("%s is not a JSON object: %w", s, err)
	}
	return strings.TrimSpace(string(data)), nil
}

// existing returns a parser of the path of a file or a directory that must exist.
func (p *parser) existing(wantDir bool) func(string) (string, error) {
	return func(s string) (string, error) {
		name, err := nonEmpty(s)
		if err != nil {
			return "", err
		}
		found := inAnyCase(p.hostPath(name))
		info, err := os.Stat(found)
		switch {
		case err != nil:
			return "", fmt.Errorf("%s does not exist", p.hostPath(name))
		case info.IsDir() && !wantDir:
			return "", fmt.Errorf("%s is a directory: name the file in it", found)
		case !info.IsDir() && wantDir:
			return "", fmt.Errorf("%s is not a directory", found)
		}
		return found, nil
	}
}

// hostPath resolves a path as the recipe writes it, on Windows too.
func (p *parser) hostPath(name string) string {
	if name = strings.ReplaceAll(name, `\`, "/"); filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(p.Dir(), name)
}

package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/guest"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// stage is an image in the making: its files and its settings so far.
type stage struct {
	name   string
	index  int
	arch   string
	files  *state
	config dockerspec.DockerOCIImageConfig
	// variables are what instructions see: ENV and ARG, the later one winning.
	variables variables
	// ownCmd says that CMD was set here, so that ENTRYPOINT leaves it be.
	ownCmd bool
	// For the build checks: whether a stage has set WORKDIR yet, and the
	// instructions in this one of which only the last counts.
	ownWorkdir bool
	once       []string
	// unseen says that it starts from an image that lint cannot look into.
	unseen bool
	// stepPrefix goes before the text of its steps.
	stepPrefix string
	// digest is that of the image that it starts from.
	digest string
}

// variables is a list of KEY=VALUE.
type variables []string

func (v variables) index(key string) int {
	return slices.IndexFunc(v, func(pair string) bool { return strings.HasPrefix(pair, key+"=") })
}

func (v variables) Get(key string) (string, bool) {
	if i := v.index(key); i >= 0 {
		return v[i][len(key)+1:], true
	}
	return "", false
}

func (v variables) Keys() []string {
	keys := make([]string, len(v))
	for i, pair := range v {
		keys[i], _, _ = strings.Cut(pair, "=")
	}
	return keys
}

func (v variables) size() (bytes int) {
	for _, pair := range v {
		bytes += len(pair) + entrySize
	}
	return bytes
}

// with returns a changed copy, since steps and stages share their lists.
func (v variables) with(key, value string) variables {
	changed := slices.Clone(v)
	if i := v.index(key); i >= 0 {
		changed[i] = key + "=" + value
		return changed
	}
	return append(changed, key+"="+value)
}

// entrySize is about what one more port, label or variable takes in memory.
const entrySize = 32

// size is what it takes to derive a stage from s.
func (s *stage) size() int {
	return entrySize * (len(s.config.Labels) + len(s.config.ExposedPorts) + len(s.config.Volumes))
}

// derive returns a stage that starts where s ends.
func (s *stage) derive(name string) *stage {
	child := *s
	child.name, child.ownCmd, child.once, child.config.OnBuild = name, false, nil, nil
	child.config.Labels = maps.Clone(s.config.Labels)
	child.config.ExposedPorts = maps.Clone(s.config.ExposedPorts)
	child.config.Volumes = maps.Clone(s.config.Volumes)
	if _, ok := child.variables.Get("PATH"); !ok {
		child.setEnv("PATH", defaultPath)
	}
	return &child
}

func (s *stage) setEnv(key, value string) {
	s.config.Env = variables(s.config.Env).with(key, value)
	s.variables = s.variables.with(key, value)
}

func (s *stage) setLabel(key, value string) {
	if s.config.Labels == nil {
		s.config.Labels = map[string]string{}
	}
	s.config.Labels[key] = value
}

// absolute resolves name against the working directory.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.config.WorkingDir, name)
}

// argv puts the shell before a command in shell form.
func (s *stage) argv(line instructions.ShellDependantCmdLine) []string {
	switch {
	case !line.PrependShell:
		return line.CmdLine
	case len(s.config.Shell) == 0:
		return []string{"/bin/sh", "-c", strings.Join(line.CmdLine, " ")}
	}
	return append(slices.Clone(s.config.Shell), strings.Join(line.CmdLine, " "))
}

// configure applies an expanded instruction that changes settings only.
func (s *stage) configure(command instructions.Command) error {
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			if pair.Key == "" || strings.ContainsAny(pair.Key, "=\x00") {
				return fmt.Errorf("%q cannot be the name of a variable: write ENV NAME=value", pair.Key)
			}
			if err := checkArguments(pair.Key + "=" + pair.Value); err != nil {
				return err
			}
			s.setEnv(pair.Key, pair.Value)
		}
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			s.setLabel(pair.Key, pair.Value)
		}
	case *instructions.MaintainerCommand:
		s.setLabel(ocispec.AnnotationAuthors, c.Maintainer)
	case *instructions.UserCommand:
		s.config.User = c.User
	case *instructions.ShellCommand:
		s.config.Shell = c.Shell
	case *instructions.CmdCommand:
		s.config.Cmd, s.ownCmd = s.argv(c.ShellDependantCmdLine), true
		return checkArguments(s.config.Cmd...)
	case *instructions.EntrypointCommand:
		s.config.Entrypoint = s.argv(c.ShellDependantCmdLine)
		if !s.ownCmd {
			s.config.Cmd = nil
		}
		return checkArguments(s.config.Entrypoint...)
	case *instructions.OnbuildCommand:
		s.config.OnBuild = append(s.config.OnBuild, c.Expression)
	case *instructions.HealthCheckCommand:
		s.config.Healthcheck = c.Health
	case *instructions.StopSignalCommand:
		s.config.StopSignal = c.Signal
		_, err := guest.ParseSignal(c.Signal)
		return err
	case *instructions.VolumeCommand:
		if s.config.Volumes == nil {
			s.config.Volumes = map[string]struct{}{}
		}
		for _, volume := range c.Volumes {
			if volume == "" {
				return errors.New("a volume's path is empty: name a directory, as in VOLUME /data")
			}
			s.config.Volumes[volume] = struct{}{}
		}
	default:
		return fmt.Errorf("%s is not supported", strings.ToUpper(command.Name()))
	}
	return nil
}

// checkArguments refuses an argument, a variable or a path that Linux would not pass to a program.
func checkArguments(arguments ...string) error {
	const maxArgument = 128 << 10
	for _, argument := range arguments {
		if len(argument) >= maxArgument {
			return fmt.Errorf("%.20q... is over Linux's limit of %d KiB for an argument or a variable: put it in a file", argument, maxArgument>>10)
		}
		if strings.Contains(argument, "\x00") {
			return fmt.Errorf("%.40q holds a NUL character, which no program can be given: remove it", argument)
		}
	}
	return nil
}

// expose records PORT[-PORT][/PROTOCOL]. As in Docker, an ADDRESS:PORT: before that means nothing.
func (s *stage) expose(spec string, spent *budget) error {
	ports, protocol, _ := strings.Cut(strings.ToLower(spec[strings.LastIndex(spec, ":")+1:]), "/")
	protocol = cmp.Or(protocol, "tcp")
	low, high, isRange := strings.Cut(ports, "-")
	if !isRange {
		high = low
	}
	first, lowErr := strconv.ParseUint(low, 10, 16)
	last, highErr := strconv.ParseUint(high, 10, 16)
	if lowErr != nil || highErr != nil || first > last || !slices.Contains([]string{"tcp", "udp", "sctp"}, protocol) {
		return fmt.Errorf("%q is not a port: write it as 8080, 53/udp or 7000-7010", spec)
	}
	if s.config.ExposedPorts == nil {
		s.config.ExposedPorts = map[string]struct{}{}
	}
	for port := first; port <= last; port++ {
		s.config.ExposedPorts[fmt.Sprintf("%d/%s", port, protocol)] = struct{}{}
	}
	return spent.spend(int(last-first+1) * entrySize)
}

package dockerfile

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
)

// planMount adds one --mount to a RUN step.
func (p *planner) planMount(s *stage, a *runAction, m *instructions.Mount) error {
	if err := checkMount(m); err != nil {
		return err
	}
	mount := wire.Mount{Target: s.absolute(m.Target), ReadOnly: m.ReadOnly, UID: number(m.UID), GID: number(m.GID), Mode: number(m.Mode)}
	switch m.Type {
	case instructions.MountTypeSecret:
		return p.planSecret(a, m, mount)
	case instructions.MountTypeTmpfs:
		mount.Size = m.SizeLimit
	case instructions.MountTypeCache:
		// As in Docker, another owner or mode makes it another directory.
		id := fmt.Sprint(cmp.Or(m.CacheID, mount.Target), "\x00", mount.UID, mount.GID, mount.Mode)
		mount.Device, mount.Source = boot.StateDevice, "/"+digest.FromString(id).Encoded()[:32]
	case instructions.MountTypeBind:
		o := &origin{selector: files.Selector{Pattern: cmp.Or(m.Source, "/"), Literal: true}}
		if m.From != "" {
			var err error
			o.kind = fromStage
			if o.stage, err = p.source(s, m.From, a.at); err != nil {
				return err
			}
		}
		mount.Device, mount.Source, mount.Overlay = boot.ProjectDevice, bindSource(len(a.origins)), !m.ReadOnly
		a.origins = append(a.origins, o)
		a.read.add("the source of the mount at "+mount.Target, o.describe())
	}
	if mount.Target == "/" {
		return invalidf("a mount cannot cover /: give it another target, or set WORKDIR first")
	}
	a.addMount(mount)
	return nil
}

func bindSource(origin int) string { return fmt.Sprintf("/%d", origin) }

func number(n *uint64) uint32 {
	if n == nil {
		return 0
	}
	return uint32(*n)
}

// checkMount refuses what the parser takes but we would not honour.
func checkMount(m *instructions.Mount) error {
	secret, bind := m.Type == instructions.MountTypeSecret, m.Type == instructions.MountTypeBind
	unsupported := ""
	switch {
	case m.Type == instructions.MountTypeSSH:
		return invalidf("--mount=type=ssh is not supported: pass a key with type=secret")
	case m.Target == "" && !secret:
		return invalidf("a %s mount needs a target", m.Type)
	case m.From != "" && !bind:
		unsupported = "from"
	case m.Source != "" && !bind && !secret:
		unsupported = "source"
	case m.Env != nil && !secret:
		unsupported = "env"
	case m.CacheID != "" && !secret && m.Type != instructions.MountTypeCache:
		unsupported = "id"
	case secret && !m.ReadOnly:
		unsupported = "rw"
	case m.Type == instructions.MountTypeTmpfs && m.ReadOnly:
		unsupported = "ro"
	default:
		return nil
	}
	return invalidf("a %s mount does not support %s", m.Type, unsupported)
}

// addMount adds a mount. Its Data, a secret, is no part of the step's key: a
// digest in a shared cache would let anyone test a guess at it.
func (a *runAction) addMount(m wire.Mount) {
	a.mounts = append(a.mounts, m)
	a.read.add("the mount at "+m.Target, fmt.Sprintln(m.Device, m.Source, m.ReadOnly, m.Overlay, m.File, m.Size, m.UID, m.GID, m.Mode))
}

func (p *planner) planSecret(a *runAction, m *instructions.Mount, mount wire.Mount) error {
	id := cmp.Or(m.Source, m.CacheID, path.Base(m.Target))
	value, given := p.opts.Secrets[id]
	if !given {
		if m.Required && !p.linting {
			return invalidf("the secret %s is required: pass --secret id=%[1]s,src=FILE", id)
		}
		a.missingSecrets = append(a.missingSecrets, id)
		return nil
	}
	variable := ""
	if m.Env != nil {
		variable = cmp.Or(*m.Env, id)
		if strings.ContainsRune(string(value), 0) {
			return invalidf("the secret %s holds a zero byte, so it cannot be a variable: mount it as a file", id)
		}
		a.command.Env = variables(a.command.Env).with(variable, string(value))
	}
	a.read.add("the use of secret "+id, a.read["the use of secret "+id], variable, m.Target)
	if m.Target == "" {
		if m.Env != nil {
			return nil
		}
		mount.Target = path.Join(wire.SecretsDir, path.Base(id))
	}
	mount.File, mount.Data, mount.Mode = true, value, cmp.Or(mount.Mode, 0o400)
	a.addMount(mount)
	return nil
}

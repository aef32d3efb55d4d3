package dockerfile

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
)

// planMount adds one --mount to a RUN step. As in Docker, an option that its type has no use for means nothing.
func (p *planner) planMount(s *stage, a *runAction, m *instructions.Mount) error {
	if err := checkArguments(m.Source, m.Target); err != nil {
		return invalid(err)
	}
	mount := wire.Mount{Target: s.absolute(m.Target), ReadOnly: m.ReadOnly, UID: number(m.UID), GID: number(m.GID), Mode: number(m.Mode)}
	switch {
	case m.Target == "" && m.Type != instructions.MountTypeSecret && m.Type != instructions.MountTypeSSH:
		return invalidf("a %s mount needs a target: add target=DIR", m.Type)
	case m.Target != "" && mount.Target == "/":
		return invalidf("a mount cannot cover /: give it another target, or set WORKDIR first")
	}
	switch m.Type {
	case instructions.MountTypeSecret:
		return p.planSecret(a, m, mount)
	case instructions.MountTypeSSH:
		return p.planSSH(a, m, mount)
	case instructions.MountTypeCache:
		return p.planCache(s, a, m, mount)
	case instructions.MountTypeBind:
		return p.planBind(s, a, m, mount)
	}
	mount.Size = m.SizeLimit
	a.addMount(mount)
	return nil
}

func (p *planner) planBind(s *stage, a *runAction, m *instructions.Mount, mount wire.Mount) (err error) {
	o := &origin{selector: files.Selector{Pattern: cmp.Or(m.Source, "/"), Literal: true}}
	if m.From != "" {
		o.kind = fromStage
		if o.stage, err = p.source(s, m.From, a.at); err != nil {
			return err
		}
	}
	mount.Device, mount.Source, mount.Overlay = boot.ProjectDevice, bindSource(len(a.origins)), !mount.ReadOnly
	a.origins = append(a.origins, o)
	a.read.add("the source of the mount at "+mount.Target, o.describe())
	a.addMount(mount)
	return nil
}

func (p *planner) planCache(s *stage, a *runAction, m *instructions.Mount, mount wire.Mount) error {
	// As in Docker, another owner or mode makes it another directory.
	id := fmt.Sprint(p.builtInArg(argCacheNamespace), cmp.Or(m.CacheID, mount.Target), "\x00", mount.UID, mount.GID, mount.Mode)
	mount.Device, mount.Source = boot.StateDevice, path.Join(cacheDir(id), path.Join("/", m.Source))
	if m.From != "" && m.From != scratch {
		// What it starts with is mounted first, in the same place, and copied from there.
		if err := p.planBind(s, a, m, wire.Mount{Target: mount.Target, ReadOnly: true}); err != nil {
			return err
		}
		mount.Seed, mount.Source = mount.Target, cacheDir(id)
		a.seeds[mount.Target] = a.origins[len(a.origins)-1]
	}
	a.addMount(mount)
	return nil
}

func cacheDir(id string) string { return "/" + digest.FromString(id).Encoded()[:32] }

// seeded returns the step's mounts, once the files of the stages that it reads are
// known. A cache that starts with other files is another directory.
func (a *runAction) seeded() []wire.Mount {
	mounts := slices.Clone(a.mounts)
	for i, m := range mounts {
		if m.Seed != "" {
			seed := a.seeds[m.Target]
			mounts[i].Source = cacheDir(hash(m.Source, seed.selector.Pattern, hashLayers(seed.stage.files.layers)))
		}
	}
	return mounts
}

func bindSource(origin int) string { return fmt.Sprintf("/%d", origin) }

func number(n *uint64) uint32 {
	if n == nil {
		return 0
	}
	return uint32(*n)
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
		a.missing = append(a.missing, "the secret "+id)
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
	mount.File, mount.ReadOnly, mount.Data, mount.Mode = true, true, value, cmp.Or(mount.Mode, 0o400)
	a.addMount(mount)
	return nil
}

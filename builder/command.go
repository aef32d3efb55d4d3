package builder

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	shell = "/bin/sh"
	// defaultHealthTimeout is Docker's, for one try of a HEALTHCHECK.
	defaultHealthTimeout = 30 * time.Second
	// scriptDir holds the recipe's scripts in the guest, and so in every clone.
	scriptDir = "/run/sbx/recipe"
)

// commandsOf lists the recipe's commands in the order in which they run.
func commandsOf(r *recipe.Recipe) []*recipe.Command {
	var probe *recipe.Command
	if r.Ready != nil {
		probe = r.Ready.Command
	}
	return slices.DeleteFunc([]*recipe.Command{r.Start, probe, r.Warmup, r.OnRestore, r.Check}, func(c *recipe.Command) bool { return c == nil })
}

// scriptsOf returns the recipe's scripts by their paths in the guest.
func scriptsOf(r *recipe.Recipe) map[string][]byte {
	scripts := map[string][]byte{}
	for _, c := range commandsOf(r) {
		if c.Script != nil {
			scripts[scriptPath(c.Script)] = c.Script.Data
		}
	}
	return scripts
}

func scriptPath(s *recipe.Script) string {
	return path.Join(scriptDir, path.Join("/", strings.ReplaceAll(s.Name, `\`, "/")))
}

// installScripts copies the recipe's scripts into the guest, for any user to run.
func installScripts(ctx context.Context, g *guest.Client, r *recipe.Recipe) error {
	scripts := scriptsOf(r)
	if len(scripts) == 0 {
		return nil
	}
	const top = "/run/"
	var archive bytes.Buffer
	var err error
	w := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(scripts)) {
		for i := len(top); i < len(name); i++ {
			if name[i] == '/' {
				err = cmp.Or(err, w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name[len(top):i], Mode: 0o755}))
			}
		}
		err = cmp.Or(err, w.WriteHeader(&tar.Header{Name: name[len(top):], Mode: 0o755, Size: int64(len(scripts[name]))}))
		_, writeErr := w.Write(scripts[name])
		err = cmp.Or(err, writeErr)
	}
	if err = cmp.Or(err, w.Close()); err == nil {
		err = g.CopyIn(ctx, top, "0:0", &archive)
	}
	if err != nil {
		return fmt.Errorf("copying the recipe's scripts to %s: %w", scriptDir, err)
	}
	return nil
}

// resolve turns a recipe's command into a program and its arguments. It returns nil for nil.
func resolve(c *recipe.Command, process snapshotfmt.Process) *snapshotfmt.Command {
	if c == nil {
		return nil
	}
	argv, timeout := c.Argv, c.Timeout
	switch {
	case c.HealthCheck:
		argv, timeout = process.HealthCheck.Argv, cmp.Or(timeout, process.HealthCheck.Timeout, defaultHealthTimeout)
	case c.Image:
		argv = slices.Concat(process.Entrypoint, process.Cmd)
	case c.Shell != "":
		argv = []string{shell, "-c", c.Shell}
	case c.Script == nil:
	case c.Script.Rest != "":
		quoted := "'" + strings.ReplaceAll(scriptPath(c.Script), "'", `'\''`) + "'"
		argv = []string{shell, "-c", quoted + " " + c.Script.Rest}
	case bytes.HasPrefix(c.Script.Data, []byte("#!")) || bytes.HasPrefix(c.Script.Data, []byte(elf.ELFMAG)):
		argv = []string{scriptPath(c.Script)}
	default:
		argv = []string{shell, scriptPath(c.Script)}
	}
	return &snapshotfmt.Command{Argv: argv, User: c.User, Timeout: timeout}
}

// vm is a running guest: the one that is built, or a clone of it.
type vm struct {
	*guest.Client
	config *snapshotfmt.Config
	// explain adds the reason to an error that the VM's end caused.
	explain func(error) error
}

func (v vm) command(c *snapshotfmt.Command) guest.Command {
	process := v.config.Process
	return guest.Command{Argv: c.Argv, Env: process.Env, User: cmp.Or(c.User, process.User), Dir: process.Workdir}
}

// run runs c to its end, and returns its last output. A failure says what
// happened, but not to which command.
func (v vm) run(ctx context.Context, c *snapshotfmt.Command, output *buildlog.Output) (lastOutput string, err error) {
	ctx, cancel := withDeadline(ctx, c.Timeout)
	defer cancel()
	command := v.command(c)
	command.Stdout, command.Stderr = output.Stream(), output.Stream()
	exit, err := v.Exec(ctx, command)
	if ctx.Err() == nil {
		err = v.outcome(exit, err)
	} else if errors.Is(err, deadlineError(c.Timeout)) {
		err = fmt.Errorf("%w: if it is slow and not stuck, give it a longer timeout", err)
	}
	return output.Finish(), err
}

// outcome is nil if a command succeeded, and otherwise says in what way it failed.
func (v vm) outcome(exit guest.Exit, err error) error {
	machine := v.config.Machine
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return mark(err, ErrInvalid)
	case err != nil || exit.Code == 0:
		return v.explain(err)
	}
	return cmp.Or(exit.Shortage(machine.Memory, machine.Disk), fmt.Errorf("exit status %d", exit.Code))
}

// commandError names the command that failed, and keeps its last output.
func commandError(what string, err error, output string) error {
	if err == nil {
		return nil
	}
	return withOutput(fmt.Errorf("%s: %w", what, err), output)
}

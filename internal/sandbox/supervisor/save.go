package supervisor

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// keptPauses is how many of a sandbox's earlier pauses a later one remembers.
const keptPauses = 64

var (
	// errUncooperative marks a capture that the guest itself prevented.
	errUncooperative = errors.New("the guest did not get ready to be saved")
	errCalledOff     = errors.New("the pause was called off")
)

func (s *supervisor) canSave() error {
	if !slices.Contains(s.spec.Bundle.Config.Agent.Capabilities, wire.OpHold.String()) {
		return errkind.Mark(machine.ErrCannotHold, errkind.ErrRefused)
	}
	return nil
}

// save captures the sandbox, after any capture that is under way. A pause that is
// on the disk can still be called off by decide. Whatever fails, the sandbox runs on.
func (s *supervisor) save(request control.Save, decide func() error, reply answer) {
	switch {
	case s.phase == stopping:
		s.tooLate(reply)
		return
	case s.phase == saving:
		s.queued = append(s.queued, func() { s.save(request, decide, reply) })
		return
	case s.phase != running:
		reply(nil, s.notReady())
		return
	}
	c := s.describe(request.Pause)
	if err := cmp.Or(s.canSave(), request.Check(c.Options.State, c.Config.Sandbox.Project)); err != nil {
		reply(nil, err)
		return
	}
	s.enter(saving)
	s.frozen, s.pausing = true, request.Pause
	record := s.record
	record.Paused = time.Now()
	s.aside(func() error {
		return s.capture(c, request, func() error {
			if err := record.Pause(s.spec.Dirs, c); err != nil {
				return err
			}
			if err := decide(); err != nil && state.Unpause(s.spec.Dirs, record.ID) == nil {
				capture.Sweep(s.spec.Dirs)
				return err
			}
			return nil
		})
	}, func(err error) {
		s.paused, s.pausing = err == nil && request.Pause, false
		switch {
		case s.paused:
			s.stop(nil)
			s.atEnd = append(s.atEnd, func(error) { reply(nil, nil) })
		case s.phase == stopping && err != nil:
			s.tooLate(reply)
		case s.phase == stopping:
			reply(nil, nil)
		default:
			s.enter(running)
			s.release()
			reply(nil, diskspace.Explain(err, s.spec.Dirs.Data))
			flushQueue(&s.queued)
		}
	})
}

// release lets commands reach a guest that runs again.
func (s *supervisor) release() {
	s.frozen = false
	flushQueue(&s.held)
}

// describe returns all of a capture that is known before the guest is stopped.
func (s *supervisor) describe(paused bool) *capture.Capture {
	config, o := *s.spec.Bundle.Config, s.options
	if hook := config.OnRestore; hook != nil { // it stays the template's user's
		config.OnRestore = &snapshotfmt.Command{Argv: hook.Argv, Timeout: hook.Timeout, User: cmp.Or(hook.User, config.Process.User, "0")}
	}
	config.Process = s.defaults
	before := cmp.Or(config.Sandbox, new(snapshotfmt.Sandbox))
	config.Sandbox = &snapshotfmt.Sandbox{
		ID: s.record.ID, Name: s.record.Name, Labels: s.record.Labels, Paused: paused, HoldsSecrets: before.HoldsSecrets, Pauses: before.Pauses,
		Project: before.Project || o.Project != "", ProjectWritable: before.ProjectWritable || o.ProjectWritable,
	}
	if paused {
		config.Sandbox.Pauses = slices.Concat(before.Pauses[max(0, len(before.Pauses)-keptPauses):], []string{rand.Text()})
	}
	kept := sandbox.StartOptions{
		Ports: s.record.Ports, Allow: s.record.Allow, AuditLog: o.AuditLog, State: o.State,
		TTL: o.TTL, OnTTL: s.record.OnTTL, Name: s.record.Name, Labels: s.record.Labels,
	}
	for _, bound := range o.Secrets {
		if source, ok := secret.Spec(bound).Unbind(); ok && paused {
			kept.Secrets = append(kept.Secrets, sandbox.Secret(source))
		}
	}
	for _, i := range o.Inject {
		if source, ok := secret.Spec(i.From).Unbind(); ok && paused {
			i.From = sandbox.Secret(source)
			kept.Inject = append(kept.Inject, i)
		}
	}
	return &capture.Capture{Config: &config, Template: s.spec.Origin, Options: kept, Authorities: s.resources.Authorities(), Expires: s.record.Expires}
}

// capture runs aside. If it returns nil for a pause, the guest is still frozen.
func (s *supervisor) capture(c *capture.Capture, request control.Save, commit func() error) (err error) {
	var temp *capture.Temp
	if request.Dir == "" {
		temp, err = capture.NewTemp(s.spec.Dirs)
	} else {
		temp, err = capture.HoldTemp(request.Dir)
	}
	if err != nil {
		return err
	}
	defer temp.Close()
	c.Dir = temp.Dir
	if err := cmp.Or(s.awaitProvisioned(), s.keepFiles(c, request.Pause)); err != nil {
		return err
	}

	frozen, thaw, err := s.freeze(request.Pause && c.Options.State != "")
	defer func() {
		if err != nil {
			thaw()
		}
	}()
	if err != nil {
		return err
	}
	files, began := c.Bundle(), time.Now()
	var copying errgroup.Group
	copying.Go(func() error { return frozen.Save(s.ctx, files.Memory, files.VMState) })
	copying.Go(func() error { return sparse.Copy(files.Scratch, fmt.Sprintf("/proc/self/fd/%d", s.disk.Fd())) })
	if err := copying.Wait(); err != nil {
		return fmt.Errorf("saving the guest: %w", err)
	}
	if c.Stopped = time.Since(began); !request.Pause {
		thaw()
	}
	if c.Changed, err = frozen.Changed(s.ctx); err != nil {
		return err
	}
	if err := s.complete(c); err != nil || !request.Pause {
		return err
	}
	return commit()
}

// freeze stops the guest, with no secret in it. thaw undoes as much as was done, once.
func (s *supervisor) freeze(flushDrives bool) (frozen frozenMachine, thaw func(), err error) {
	ctx, cancel := context.WithTimeoutCause(s.ctx, control.FlushTimeout, fmt.Errorf("it did not answer within %v", control.FlushTimeout))
	defer cancel()
	putBack, err := s.resources.Withdraw(ctx, flushDrives)
	if err == nil {
		frozen, err = s.vm.Freeze(ctx)
	}
	wasFrozen := err == nil
	if _, refused := errors.AsType[*wire.Failure](err); refused || err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w: %w", errUncooperative, err)
	}
	return frozen, sync.OnceFunc(func() {
		var failure error
		if wasFrozen {
			failure = frozen.Thaw(s.ctx)
		}
		ctx, cancel := context.WithTimeout(s.ctx, control.FlushTimeout)
		defer cancel()
		if failure = cmp.Or(failure, putBack(ctx)); failure != nil && s.ctx.Err() == nil {
			s.resources.Log.Warn("after a capture", "error", failure)
		}
		s.post(s.release)
		// Its clock stood still, and its random generator has a twin now.
		go s.guest.Refresh(s.ctx) //nolint:errcheck // a guest that does not answer fails its next command
	}), err
}

// keepFiles gives the capture what does not change: the template and the project.
// A pause must own them; anything else can go back to the cache.
func (s *supervisor) keepFiles(c *capture.Capture, own bool) error {
	origin := s.linkTemplate()
	_ = capture.LinkOrCopy(filepath.Join(origin, capture.SnapshotsFile), c.Path(capture.SnapshotsFile)) // most have none
	var err error
	if dir, ok := capture.TemplateDir(origin); ok {
		err = capture.KeepTemplate(c.Dir, c.Template.Config, dir, os.Link)
	} else if own && capture.IsWhole(s.spec.Entry) {
		err = capture.KeepTemplate(c.Dir, c.Template.Config, s.spec.Entry, capture.LinkOrCopy)
	} else if own {
		err = fmt.Errorf("they are not all in the cache: run `sbxpull pull %s`", c.Template.Ref)
	}
	if err != nil {
		return fmt.Errorf("keeping the template's files: %w", err)
	}
	if s.spec.Bundle.Project != "" {
		inherited := s.spec.Bundle.Project
		if dir, ok := capture.TemplateDir(origin); ok && !strings.HasPrefix(inherited, origin) {
			inherited = filepath.Join(dir, snapshotfmt.FileProject)
		}
		return capture.LinkOrCopy(inherited, c.Path(snapshotfmt.FileProject))
	}
	return s.resources.KeepProject(c.Path(snapshotfmt.FileProject))
}

// linkTemplate lets the sandbox be saved after the cache is deleted, where links
// can be had. It returns the directory of the sandbox's origin.
func (s *supervisor) linkTemplate() string {
	origin := filepath.Join(s.dir, state.OriginDir)
	if s.spec.Entry != "" && capture.IsWhole(s.spec.Entry) {
		_ = os.Mkdir(origin, 0o700)
		_ = capture.KeepTemplate(origin, s.spec.Origin.Config, s.spec.Entry, os.Link)
	}
	return origin
}

// complete does what need not keep the guest waiting.
func (s *supervisor) complete(c *capture.Capture) (err error) {
	if s.spec.Inherits {
		parent, err := capture.Read(filepath.Join(s.dir, state.OriginDir))
		if err == nil {
			err = c.Inherit(parent)
		}
		if err != nil {
			return fmt.Errorf("adding the pages that it inherited: %w", err)
		}
	}
	if s.resources.HasSecrets() {
		if err := c.Search(s.resources.Secrets.Set()); err != nil {
			return err
		}
	}
	if c.Options.State != "" {
		path := volume.Path(s.spec.Dirs.Volumes(), c.Options.State)
		info, err := os.Stat(path)
		if err = cmp.Or(err, atomicfile.Flush(path)); err != nil {
			return err
		}
		c.VolumeTime = info.ModTime()
	}
	// It is this VMM and this host that the guest has run on.
	if c.Config.Platform, err = s.vm.Describe(c.Config.Platform); err != nil {
		return err
	}
	return c.Write()
}

// awaitDecision lets the client of a pause call it off. If the client is killed
// or stalls, the pause stands: it may have been stored already.
func (s *supervisor) awaitDecision(conn wire.Conn, m *wire.Messages) error {
	hangUp := func() { _ = conn.Close() }
	defer context.AfterFunc(s.ctx, hangUp)()
	stalled := time.AfterFunc(control.FlushTimeout, hangUp)
	defer stalled.Stop()
	_ = m.Send(wire.KindStarted, nil) // a failure shows as one to read
	for {
		switch kind, _, _ := m.Receive(); kind {
		case wire.KindAck:
			stalled.Reset(control.FlushTimeout)
		case wire.KindSignal:
			return errCalledOff
		default:
			return nil
		}
	}
}

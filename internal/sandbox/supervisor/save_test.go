package supervisor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
)

func agree() error { return nil }

func (r *rig) capture(save control.Save, decide func() error) *outcome {
	return r.send(func(reply answer) { r.save(save, decide, reply) })
}

// runWith starts a sandbox, and forgets what that asked of the VM.
func (r *rig) runWith(o sandbox.StartOptions) {
	r.answered(r.begin(o), "")
	r.vm.requests = nil
}

func TestRunningToSavingToRunningOneAtATime(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runWith(sandbox.StartOptions{})
		save := r.vm.hold("save")
		first, second := r.capture(control.Save{Copies: true}, nil), r.capture(control.Save{Copies: true}, nil)
		r.is(saving, sandbox.StateRunning)
		command := r.send(r.admit)
		r.asked("freeze save")
		save()
		for _, o := range []*outcome{first, second, command} {
			r.answered(o, "")
		}
		r.is(running, sandbox.StateRunning)
	})
}

func TestSavingToStoppingAsPaused(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runWith(withState)
		r.answered(r.capture(control.Save{Pause: true}, agree), "")
		r.is(ended, sandbox.StatePaused)
		r.asked("prepare freeze save") // the guest syncs its volume, and is never thawed or flushed
		if err := state.CheckVolume(r.spec.Dirs, "v", ""); !errors.Is(err, sandbox.ErrVolumeInUse) {
			r.t.Errorf("its volume: %v", err)
		}
	})
}

func TestAPauseThatFailsAnywhereLeavesItRunningAndTheNextIsWhole(t *testing.T) {
	for _, step := range []string{"prepare", "freeze", "save", "decide", "commit"} {
		t.Run(step, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.runWith(sandbox.StartOptions{Secrets: []sandbox.Secret{{ID: "key", Value: []byte("hunter22")}}})
				r.vm.on(step, refuse)
				if step == "commit" {
					_ = os.WriteFile(r.spec.Dirs.Paused(), nil, 0o600)
				}
				failed := r.capture(control.Save{Pause: true}, func() error { return r.vm.do(context.Background(), "decide") })
				r.answered(failed, map[bool]string{false: "the guest says no", true: "not a directory"}[step == "commit"])
				_ = os.Remove(r.spec.Dirs.Paused())
				r.is(running, sandbox.StateRunning)
				if history := r.vm.history(); strings.Count(history, "prepare") != 2 || strings.Contains(history, "save") != strings.Contains(history, "thaw") {
					r.t.Errorf("it was not thawed, or its secret not put back: %s", history)
				}
				if left, _ := os.ReadDir(r.spec.Dirs.Captures()); len(left) > 0 {
					r.t.Errorf("it left %v", left)
				}
				r.vm.on(step, nil)
				r.answered(r.capture(control.Save{Pause: true}, agree), "")
				r.is(ended, sandbox.StatePaused)
			})
		})
	}
}

func TestAStopOrTheTimeToLiveEndsACapture(t *testing.T) {
	for listed, end := range map[sandbox.State]func(r *rig){
		"":                  func(r *rig) { r.answered(r.request(stopRequest), "") },
		sandbox.StateFailed: func(*rig) { time.Sleep(time.Second) },
	} {
		withRig(t, func(r *rig) {
			options := withState
			options.TTL = time.Second
			r.runWith(options)
			r.vm.hold("save")
			first, second := r.capture(control.Save{Pause: true}, agree), r.capture(control.Save{Pause: true}, agree)
			end(r)
			r.answered(first, wire.ErrClosed.Error())
			r.answered(second, wire.ErrClosed.Error())
			r.is(ended, listed)
			if history := r.vm.history(); !strings.Contains(history, "thaw") || !strings.Contains(history, "flush") {
				r.t.Errorf("its volume was not flushed: %s", history)
			}
		})
	}
}

func TestTheTimeToLivePauses(t *testing.T) {
	options := sandbox.StartOptions{TTL: time.Second, OnTTL: sandbox.OnTTLPause}
	t.Run("after a capture that is under way", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.runWith(options)
			save := r.vm.hold("save")
			fork := r.capture(control.Save{Copies: true}, nil)
			time.Sleep(2 * time.Second)
			save()
			r.answered(fork, "")
			r.is(ended, sandbox.StatePaused)
		})
	})
	t.Run("later, if the host fails", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.runWith(options)
			r.vm.on("freeze", refuse)
			time.Sleep(2 * time.Second)
			r.is(running, sandbox.StateRunning)
			r.vm.on("freeze", nil)
			time.Sleep(pauseRetry)
			r.is(ended, sandbox.StatePaused)
		})
	})
	t.Run("once a lazy template is whole", func(t *testing.T) {
		withRig(t, func(r *rig) {
			marker := filepath.Join(r.spec.Entry, "whole.json")
			_ = os.Rename(marker, marker+".not")
			r.runWith(options)
			time.Sleep(2 * time.Second)
			r.is(running, sandbox.StateRunning)
			_ = os.Rename(marker+".not", marker)
			time.Sleep(pauseRetry)
			r.is(ended, sandbox.StatePaused)
		})
	})
	t.Run("or stops a guest that will not be held", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.runWith(options)
			r.vm.hold("freeze")
			time.Sleep(time.Second + control.FlushTimeout)
			r.is(ended, sandbox.StateFailed)
		})
	})
}

func TestAResumeThatFailsLeavesThePausedSandbox(t *testing.T) {
	withRig(t, func(r *rig) {
		paused := filepath.Join(r.spec.Dirs.Paused(), r.record.ID)
		if err := (state.Record{Dir: paused, Info: sandbox.Info{ID: r.record.ID, State: sandbox.StatePaused}}).Write(); err != nil {
			r.t.Fatal(err)
		}
		r.spec.Resume = r.record.ID
		r.vm.on("prepare", refuse)
		r.answered(r.begin(withState), "the guest says no")
		r.is(ended, sandbox.StatePaused)
		if strings.Contains(r.vm.history(), "flush") {
			r.t.Error("its volume was flushed")
		}
	})
}

func TestAClaimThatTheTemplateIsTooOldForIsRefused(t *testing.T) {
	withRig(t, func(r *rig) {
		r.warmUp()
		r.spec.Bundle.Config.Agent.Capabilities = nil
		r.answered(r.request(control.Request{Method: control.MethodClaim, Options: sandbox.StartOptions{OnTTL: sandbox.OnTTLPause}}), "build the template again")
	})
}

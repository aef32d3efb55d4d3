package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

var (
	stopRequest  = control.Request{Method: control.MethodStop}
	claimRequest = control.Request{Method: control.MethodClaim, Options: withState}
)

func (r *rig) warmUp() {
	r.spec.Warm = true
	r.answered(r.begin(sandbox.StartOptions{}), "")
}

func TestStartingToClaimingToRunningToEnded(t *testing.T) {
	withRig(t, func(r *rig) {
		connect, attach, flush := r.vm.hold("connect"), r.vm.hold("attach"), r.vm.hold("flush")
		started := r.begin(withState)
		r.is(starting, sandbox.StateStarting)
		connect()
		r.is(claiming, sandbox.StateStarting)
		attach()
		r.answered(started, "")
		r.is(running, sandbox.StateRunning)
		stopped := r.request(stopRequest)
		r.is(stopping, sandbox.StateRunning)
		flush()
		r.answered(stopped, "")
		r.is(ended, "")
		r.asked("connect renew attach prepare flush")
	})
}

func TestStartingToWarmToClaimingOnce(t *testing.T) {
	withRig(t, func(r *rig) {
		r.warmUp()
		r.is(warm, sandbox.StateWarm)
		attach := r.vm.hold("attach")
		first := r.request(claimRequest)
		r.is(claiming, sandbox.StateWarm)
		r.answered(r.request(claimRequest), "not waiting in a pool")
		attach()
		r.answered(first, "")
		r.is(running, sandbox.StateRunning)
		r.answered(r.request(claimRequest), "not waiting in a pool")
	})
}

func TestStartingToStopping(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(r *rig)
		want string
	}{
		"asked":    {func(r *rig) { r.answered(r.request(stopRequest), "") }, "was stopped"},
		"too slow": {func(*rig) { time.Sleep(stepTimeout) }, "did not load the snapshot"},
		"no pages": {func(r *rig) { r.fail(errors.New("no pages")) }, "no pages"},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.vm.hold("connect")
				started := r.begin(withState)
				c.end(r)
				r.answered(started, c.want)
				r.is(ended, "") // its caller has been told
				r.asked("connect")
			})
		})
	}
}

func TestWarmToStopping(t *testing.T) {
	withRig(t, func(r *rig) {
		r.warmUp()
		r.answered(r.request(stopRequest), "")
		r.is(ended, "")
	})
}

func TestClaimingToStopping(t *testing.T) {
	t.Run("a failed claim is the caller's, and frees what it took", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.warmUp()
			r.vm.on("attach", refuse)
			r.answered(r.request(claimRequest), "the guest says no")
			r.is(ended, "")
			if volumes, err := volume.List(r.spec.Dirs.Volumes()); err != nil || len(volumes) != 1 || volumes[0].InUse {
				r.t.Errorf("volumes: %+v, %v", volumes, err)
			}
		})
	})
	t.Run("a guest that died in the pool is not", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.warmUp()
			r.vm.on("renew", refuse)
			r.answered(r.request(claimRequest), wire.ErrClosed.Error())
			r.is(ended, sandbox.StateFailed)
		})
	})
	t.Run("a stop during on_restore flushes", func(t *testing.T) {
		withRig(t, func(r *rig) {
			r.spec.Bundle.Config.OnRestore = &snapshotfmt.Command{Argv: []string{"hook"}}
			r.vm.hold("exec")
			started := r.begin(withState)
			r.answered(r.request(stopRequest), "")
			r.answered(started, "was stopped")
			r.asked("connect renew attach prepare exec flush")
		})
	})
}

func TestCommandsWaitForDrivesAndSecrets(t *testing.T) {
	withRig(t, func(r *rig) {
		prepare := r.vm.hold("prepare")
		r.answered(r.begin(withState), "")
		go r.openInGuest(wire.Request(wire.OpExec, &wire.Exec{})) //nolint:errcheck // the history shows it
		synctest.Wait()
		r.asked("connect renew attach prepare")
		prepare()
		r.asked("connect renew attach prepare exec")
	})
}

func TestAGuestThatTakesNoDrivesFails(t *testing.T) {
	withRig(t, func(r *rig) {
		prepare := make(chan struct{})
		r.vm.on("prepare", func(ctx context.Context) error { <-prepare; return refuse(ctx) })
		r.answered(r.begin(withState), "")
		close(prepare)
		if record := r.is(ended, sandbox.StateFailed); !strings.Contains(record.Reason, "state volume") {
			r.t.Errorf("reason: %s", record.Reason)
		}
	})
}

func TestAGuestThatHangsIsKilledAfterTheFlushsAllowance(t *testing.T) {
	withRig(t, func(r *rig) {
		r.vm.on("flush", r.vm.hang)
		options, began := withState, time.Now()
		options.TTL = 20 * time.Second
		r.answered(r.begin(options), "")
		time.Sleep(options.TTL + control.FlushTimeout - time.Millisecond)
		r.is(stopping, sandbox.StateRunning)
		extended := r.request(control.Request{Method: control.MethodTTL, TTL: time.Hour})
		time.Sleep(time.Millisecond)
		record := r.is(ended, sandbox.StateFailed)
		r.answered(extended, wire.ErrClosed.Error())
		if lived := r.vm.killedAt.Sub(began); lived != options.TTL+control.FlushTimeout {
			r.t.Errorf("the VMM lived for %v", lived)
		}
		if record.Cause != sandbox.CauseTTL || !strings.Contains(record.Reason, "not flushed") {
			r.t.Errorf("it ended of %s: %s", record.Cause, record.Reason)
		}
	})
}

func TestANewTimeToLiveReplacesTheOld(t *testing.T) {
	withRig(t, func(r *rig) {
		r.answered(r.begin(sandbox.StartOptions{TTL: time.Minute}), "")
		r.answered(r.request(control.Request{Method: control.MethodTTL, TTL: time.Hour}), "")
		time.Sleep(time.Hour - time.Second)
		r.is(running, sandbox.StateRunning)
		time.Sleep(time.Second)
		r.is(ended, sandbox.StateFailed)
	})
}

func TestAStopSignalIsSentWithoutAVolume(t *testing.T) {
	withRig(t, func(r *rig) {
		r.spec.Bundle.Config.Process.StopSignal = "SIGQUIT"
		r.answered(r.begin(sandbox.StartOptions{}), "")
		r.answered(r.request(stopRequest), "")
		r.asked("connect renew flush")
	})
}

func TestAnEndHasItsCauseAndItsConsoleWithoutSecrets(t *testing.T) {
	for _, c := range []struct {
		lastWords string
		oom       bool
		want      sandbox.Cause
	}{
		{"Kernel panic - not syncing: sysrq triggered crash", false, sandbox.CausePanic},
		{"Kernel panic - not syncing: System is deadlocked on memory", false, sandbox.CauseMemory},
		{"reboot: Power down", false, sandbox.CauseShutdown},
		{"all is well", true, sandbox.CauseMemory},
		{"all is well", false, sandbox.CauseKilled},
	} {
		withRig(t, func(r *rig) {
			r.vm.oom = c.oom
			r.answered(r.begin(sandbox.StartOptions{Secrets: []sandbox.Secret{{ID: "key", Value: []byte("hunter22")}}}), "")
			fmt.Fprintf(r.vm.Console(), "key: hunter22\n%s\n", c.lastWords)
			r.vm.end()
			time.Sleep(time.Second)
			if record := r.is(ended, sandbox.StateFailed); record.Cause != c.want || record.Console != "key: ***\n"+c.lastWords {
				r.t.Errorf("after %q, want %s: %+v", c.lastWords, c.want, record.Info)
			}
		})
	}
}

func TestAnAgentIsAskedOnlyWhatItKnows(t *testing.T) {
	withRig(t, func(r *rig) {
		r.spec.Bundle.Config.Agent.Capabilities = []string{"renew"}
		r.answered(r.begin(sandbox.StartOptions{}), "")
		_, err := r.openInGuest(wire.Request(wire.OpExec, &wire.Exec{}))
		if !errors.Is(err, sandbox.ErrRefused) || !strings.Contains(err.Error(), "build the template again") {
			r.t.Errorf("got %v", err)
		}
		r.asked("connect renew")
	})
}

func TestOnlyUnderKVMAWaitingGuestReadsItsHotSet(t *testing.T) {
	for emulated, want := range map[bool]string{false: "connect renew touch exec renew", true: "connect renew exec renew"} {
		withRig(t, func(r *rig) {
			r.spec.Bundle.Config.Platform.Emulated = emulated
			r.spec.Bundle.Memory, r.spec.HotFile = r.disk.Name(), filepath.Join(r.spec.Entry, "hot")
			if err := os.WriteFile(r.spec.HotFile, prefetch.Encode(snapshotfmt.HotSet{}.With(snapshotfmt.FileMemory, 1)), 0o600); err != nil {
				r.t.Fatal(err)
			}
			r.warmUp()
			r.asked(want)
		})
	}
}

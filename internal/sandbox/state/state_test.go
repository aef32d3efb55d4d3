package state_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/sandbox"
)

// This is what the first release wrote, and where.
const releasedRecord = `{"id":"0123456789ab","template":"web:1","digest":"sha256:0","state":"running","vmm":"qemu","pid":7,"vmmPid":8,
"started":"2026-01-02T03:04:05Z","ports":[{"address":"127.0.0.1:80","guest":8}],"phases":[{"name":"load","nanos":5}],"driver":{},"vm":{}}`

func TestASandboxOfTheFirstReleaseIsListedAndSwept(t *testing.T) {
	dirs, err := home.Find(t.TempDir())
	dir := filepath.Join(dirs.Cache, "sandboxes", "0123456789ab")
	fatal.If(t, errors.Join(err, os.MkdirAll(dir, 0o700), os.WriteFile(dir+"/sandbox.json", []byte(releasedRecord), 0o600)))
	lock, err := flock.Open(dir, flock.Exclusive)
	fatal.If(t, err)
	r, err := state.Find(dirs, "0123")
	if err != nil || r.Dir != dir || r.State != sandbox.StateRunning || !slices.Equal(r.Phases, []sandbox.Phase{{Name: "load", Took: 5}}) {
		t.Fatalf("found %+v, %v", r, err)
	}
	if written, _ := json.Marshal(r); !bytes.Contains(written, []byte(`"phases":[{"name":"load","nanos":5}]`)) {
		t.Errorf("the first release could not read %s", written)
	}
	lock.Close()
	if r, err = state.Find(dirs, "0123456789ab"); err != nil || r.State != sandbox.StateFailed || r.Cause != sandbox.CauseKilled {
		t.Errorf("after its supervisor died: %+v, %v", r, err)
	}
}

func TestARecordSurvivesADiskThatSomethingElseFilled(t *testing.T) {
	disk := storetest.NewDisk(t, 1<<20)
	if !disk.Small {
		t.Skip("no disk can be filled here")
	}
	dirs := home.Dirs{Data: disk.Dir, Cache: disk.Dir + "/cache"}
	dir, err := state.Create(dirs, "")
	fatal.If(t, err)
	defer dir.Close()
	r := state.Record{Dir: dir.Name(), Info: sandbox.Info{ID: filepath.Base(dir.Name())}}
	fatal.If(t, errors.Join(r.Reserve(dirs), r.Write()))
	disk.Fill(t, 0)
	r.Cause, r.Reason = sandbox.CauseDisk, strings.Repeat("full ", 2000)
	fatal.If(t, r.End(dirs))
	if kept, err := state.Find(dirs, r.ID); err != nil || kept.Reason != r.Reason {
		t.Errorf("kept %.100q, %v", kept.Reason, err)
	}
}

package host_test

import (
	"errors"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/host"
)

func TestLimitsComeFromOptionsOverTheConfiguration(t *testing.T) {
	f, ref := newPullFixture(t), "file://"+t.TempDir()+"/large:1"
	f.publish(ref, 0)
	f.check(os.WriteFile(f.dirs.ConfigFile(), []byte("limits: {sandboxes: 5, cpus: 3, memory: 1MiB}"), 0o600))
	h, err := host.Open(host.Options{Home: f.dirs.Config, AllowEmulated: true, Limits: host.Limits{CPUs: 8}})
	f.check(err)
	if room, err := h.Room(); err != nil || room.Sandboxes.Free != 5 || room.CPUs.Free != 8 {
		t.Errorf("got %+v, %v", room, err)
	}
	if _, err := h.Start(t.Context(), ref, host.StartOptions{}); !errors.Is(err, host.ErrRefused) || !strings.Contains(err.Error(), "limits.memory") {
		t.Errorf("a start that can never fit: %v", err)
	}
	if pulled, err := h.Pull(t.Context(), ref); err != nil || pulled.Cached {
		t.Errorf("the refused start downloaded its template: %+v, %v", pulled, err)
	}
	for _, bad := range []host.Limits{{Sandboxes: -1}, {Disk: -1}, {Overcommit: 0.5}, {Overcommit: math.NaN()}} {
		if _, err := host.Open(host.Options{Home: f.dirs.Config, Limits: bad}); !errors.Is(err, host.ErrInvalidOption) {
			t.Errorf("%+v: %v", bad, err)
		}
	}
}

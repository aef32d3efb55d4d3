package machine_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
)

// counter reads one line of a cgroup's file.
func counter(t *testing.T, file, name string) (n int64) {
	text, err := os.ReadFile("/sys/fs/cgroup/" + file)
	fatal.If(t, err)
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+name)
	_, err = fmt.Sscan(rest, &n)
	fatal.If(t, err)
	return n
}

func TestLabJail(t *testing.T) {
	if !inLab {
		t.Skip("a real Firecracker runs only under scripts/lab: see scripts/test-captures")
	}
	driver := chooseDriver(t)
	template := buildTemplate(t, driver, 192<<20)
	const fillMemory = "dd if=/dev/zero of=/dev/shm/fill bs=1M count=100;"

	t.Run("AFullGuestWrites", func(t *testing.T) {
		c := start(t, platform.Jailed(driver, vmm.Jail{MemoryRoom: 32 << 20}), template)
		c.run(fillMemory + "dd if=/dev/zero of=/large bs=1M count=150; sync")
		if counter(t, "sbxkit/"+c.spec.ID+"/memory.events", "max") == 0 {
			t.Error("the guest never reached its limit")
		}
	})

	t.Run("AKillIsNamed", func(t *testing.T) {
		c := start(t, driver, template)
		fatal.If(t, os.WriteFile("/sys/fs/cgroup/sbxkit/"+c.spec.ID+"/memory.max", []byte("40M"), 0))
		_, err := c.Guest.Exec(t.Context(), guest.Command{Argv: []string{"sh", "-c", fillMemory}})
		<-c.Done()
		if err = c.Explain(err); !c.KilledForMemory() || !errors.Is(err, machine.ErrStopped) || !strings.Contains(err.Error(), "vmm_memory") {
			t.Errorf("got %v", err)
		}
	})

	t.Run("BesideBusyPods", func(t *testing.T) {
		c := start(t, platform.Jailed(driver, vmm.Jail{CgroupParent: "a/b", CPUWeight: 2500}), template)
		c.run("while :; do :; done >/dev/null 2>&1 &")
		const pods = "/sys/fs/cgroup/a/b/pods"
		fatal.If(t, errors.Join(os.Mkdir(pods, 0o755), os.WriteFile(pods+"/cpu.weight", []byte("2500"), 0)))
		dir, err := os.Open(pods)
		fatal.If(t, err)
		defer dir.Close()
		busy := exec.Command("sh", "-c", "while :; do :; done")
		busy.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
		fatal.If(t, busy.Start())
		ours := "a/b/sbxkit/" + c.spec.ID + "/cpu.stat"
		before := counter(t, ours, "usage_usec")
		time.Sleep(3 * time.Second)
		guestTime, podTime := counter(t, ours, "usage_usec")-before, counter(t, "a/b/pods/cpu.stat", "usage_usec")
		_, _ = busy.Process.Kill(), busy.Wait()
		if t.Logf("the guest had %d µs and the pods %d", guestTime, podTime); guestTime < podTime/3 { // with no weight, a 25th
			t.Error("the guest was starved")
		}
		fatal.If(t, c.Close())
		if _, err := os.Stat(pods); err != nil {
			t.Errorf("a cgroup of another's was removed: %v", err)
		}
	})
}

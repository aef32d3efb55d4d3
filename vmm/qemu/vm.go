package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

type vm struct {
	driver  *driver
	monitor *monitor
	agent   net.Conn

	mu   sync.Mutex // guards the monitor's exchanges and spec.Drives
	spec vmm.Spec
	// header starts the state that the VM was restored from, if it tracks changes.
	header []byte
}

func (d *driver) Connect(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	// The channel comes first: the guest was saved with it connected, and must
	// find it so, or it would see the port close and open.
	agent, err := unixsock.Dial(filepath.Join(spec.Dir, agentSocket))
	if err != nil {
		return nil, fmt.Errorf("QEMU has ended: %w", err)
	}
	conn, err := unixsock.Dial(filepath.Join(spec.Dir, monitorSocket))
	if err != nil {
		agent.Close()
		return nil, fmt.Errorf("QEMU has ended: %w", err)
	}
	spec.Drives = slices.Clone(spec.Drives)
	v := &vm{driver: d, monitor: newMonitor(conn), agent: agent, spec: spec}

	step, commands := "booting", []command{{Execute: "qmp_capabilities"}, {Execute: "cont"}}
	if spec.Restore != nil {
		step = "loading the snapshot"
		if spec.Restore.TrackChanges {
			v.header = readHeader(spec.Restore.State)
		}
		uri := fmt.Sprintf("fd:%d", stateFD)
		if d.migratesToFiles() {
			uri = fmt.Sprintf("file:/proc/self/fd/%d", stateFD)
		}
		commands = append(commands[:1], enable("x-ignore-shared"), command{"migrate-incoming", object{"uri": uri}})
	}
	resumed := func(m message) bool { return m.Event == "RESUME" }
	if err := v.monitor.run(ctx, resumed, commands...); err != nil {
		v.Close()
		return nil, fmt.Errorf("%s: %w", step, err)
	}
	return v, nil
}

// enable turns migration capabilities on. x-ignore-shared leaves RAM out of the stream.
func enable(names ...string) command {
	var list []object
	for _, name := range names {
		list = append(list, object{"capability": name, "state": true})
	}
	return command{"migrate-set-capabilities", object{"capabilities": list}}
}

// Dial returns at once: QEMU holds what is written until the guest opens its port.
func (v *vm) Dial(context.Context) (io.ReadWriteCloser, error) { return v.agent, nil }

func (v *vm) Attach(ctx context.Context, driveID, path string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	i, err := launch.Placeholder(v.spec.Drives, driveID)
	if err != nil {
		return err
	}
	drive := v.spec.Drives[i]
	if drive.Path, err = filepath.Abs(path); err != nil {
		return err
	}
	file := backing(drive)
	file["node-name"] = "attached" + strconv.Itoa(i)
	err = v.monitor.run(ctx, nil,
		command{"blockdev-add", file},
		command{"blockdev-reopen", object{"options": []object{driveNode(i, drive, file["node-name"])}}})
	if err != nil {
		return fmt.Errorf("attaching the %s drive: %w", driveID, err)
	}
	v.spec.Drives[i] = drive
	return nil
}

func (v *vm) Snapshot(ctx context.Context, memory, state string) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := launch.CheckSnapshot(v.spec, memory, state); err != nil {
		return err
	}
	if err := v.saveState(ctx); err != nil {
		return fmt.Errorf("saving the guest's state: %w", err)
	}
	return errors.Join(
		os.Rename(filepath.Join(v.spec.Dir, memoryFile), memory),
		os.Rename(filepath.Join(v.spec.Dir, stateFile), state))
}

// saveState lets the migration stop the guest. One that was running until then
// starts as soon as it is loaded, which saves every restore a command.
func (v *vm) saveState(ctx context.Context) error {
	file, err := os.Create(filepath.Join(v.spec.Dir, stateFile))
	if err != nil {
		return err
	}
	defer file.Close()
	uri := "file:" + stateFile
	if !v.driver.migratesToFiles() {
		uri = "fd:state"
		if err := v.monitor.give(ctx, "state", file); err != nil {
			return err
		}
	}
	var status string
	ended := func(m message) bool {
		status = m.Data.Status
		return m.Event == "MIGRATION" && (status == "completed" || status == "failed")
	}
	err = v.monitor.run(ctx, ended, enable("x-ignore-shared", "events"), command{"migrate", object{"uri": uri}})
	if err == nil && status != "completed" {
		return fmt.Errorf("QEMU could not write it: is the disk of %s full?", v.spec.Dir)
	}
	return err
}

func (v *vm) Close() error {
	v.agent.Close() // whoever dialled it may have closed it already
	return v.monitor.conn.Close()
}

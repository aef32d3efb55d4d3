package agent

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	hostsFile     = "/etc/hosts"
	hostnameFile  = "/etc/hostname"
	resolverFile  = "/etc/resolv.conf"
	machineIDFile = "/etc/machine-id"
	// D-Bus keeps a copy of the machine id.
	busIDFile = "/var/lib/dbus/machine-id"
)

// identityFiles hold the hostname or the machine id.
var identityFiles = [...]string{hostsFile, hostnameFile, machineIDFile}

// identity is what must differ between clones. Its files are in memory, mounted
// over the image's and mapped before the snapshot, so that renewing them is a
// copy; a write through the overlay would take a third of the restore.
type identity struct {
	hostname, machineID string
	mapped              [][]byte
	// The places in mapped that hold each value.
	hostnames, machineIDs [][]byte
	random                int
}

func (id *identity) install(step bool) error {
	id.hostname = strings.Repeat("h", wire.HostnameLength)
	id.machineID = strings.Repeat("m", wire.MachineIDLength)
	files := map[string]string{
		hostnameFile: id.hostname + "\n",
		hostsFile: fmt.Sprintf("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t%s\n%s\t%s\n",
			id.hostname, netip.AddrFrom4(wire.HostIP), wire.HostName),
		resolverFile: fmt.Sprintf("nameserver %s\n", netip.AddrFrom4(wire.GatewayIP)),
	}
	if !step { // a package's install script may replace this one
		files[machineIDFile] = id.machineID + "\n"
	}
	for target, content := range files {
		if err := os.WriteFile(backing(target), []byte(content), 0o644); err != nil {
			return err
		}
		if err := bind(backing(target), target); err != nil {
			return err
		}
	}
	if info, err := os.Lstat(busIDFile); !step && err == nil && info.Mode().IsRegular() {
		if err := bind(backing(machineIDFile), busIDFile); err != nil {
			return err
		}
	}
	return errors.Join(id.openRandom(), id.mapFiles())
}

func (id *identity) openRandom() (err error) {
	if id.random > 0 {
		return nil
	}
	if id.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("opening /dev/urandom: %w", err)
	}
	return nil
}

func backing(target string) string { return filepath.Join(private, filepath.Base(target)) }

// mapFiles finds the values anew, since a warm-up may have edited the files.
func (id *identity) mapFiles() error {
	for _, data := range id.mapped {
		_ = unix.Munmap(data) // it is a whole mapping of ours
	}
	id.mapped, id.hostnames, id.machineIDs = nil, nil, nil
	if err := os.WriteFile(backing(machineIDFile), []byte(id.machineID+"\n"), 0o644); err != nil {
		return err
	}
	for _, target := range identityFiles {
		data, err := mapFile(backing(target))
		if err != nil {
			return fmt.Errorf("mapping %s: %w", target, err)
		}
		id.mapped = append(id.mapped, data)
		id.hostnames = append(id.hostnames, occurrences(data, id.hostname)...)
		id.machineIDs = append(id.machineIDs, occurrences(data, id.machineID)...)
	}
	return id.write() // takes the write faults now
}

func mapFile(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || info.Size() == 0 {
		return nil, err
	}
	return unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func occurrences(data []byte, value string) (places [][]byte) {
	for {
		i := bytes.Index(data, []byte(value))
		if i < 0 {
			return places
		}
		places, data = append(places, data[i:i+len(value)]), data[i+len(value):]
	}
}

func (id *identity) write() (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errors.New("a program truncated /etc/hosts, /etc/hostname or /etc/machine-id while they were renewed")
		}
	}()
	for _, place := range id.hostnames {
		copy(place, id.hostname)
	}
	for _, place := range id.machineIDs {
		copy(place, id.machineID)
	}
	return nil
}

func (a *agent) renew(c *call) (wire.Record, error) {
	var r wire.Renew
	if err := wire.Decode(c.args, &r); err != nil {
		return nil, err
	}
	if len(r.Hostname) != wire.HostnameLength || len(r.MachineID) != wire.MachineIDLength {
		return nil, fmt.Errorf("%w: an identity of the wrong length", wire.ErrProtocol)
	}
	if err := errors.Join(a.identity.catchUp(&r), a.followEdits()); err != nil {
		return nil, err
	}
	if err := unix.Sethostname([]byte(r.Hostname)); err != nil {
		return nil, fmt.Errorf("setting the hostname: %w", err)
	}
	a.identity.hostname, a.identity.machineID = r.Hostname, r.MachineID
	return nil, a.identity.write()
}

// catchUp is what any guest needs that has stood still.
func (id *identity) catchUp(r *wire.Renew) error {
	now := unix.NsecToTimespec(r.UnixNano)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("setting the clock: %w", err)
	}
	if err := id.reseed(r.Seed); err != nil {
		return fmt.Errorf("reseeding the kernel's random generator: %w", err)
	}
	return nil
}

// reseed does not rely on VMGenID, which some kernels lack and the rest act on
// only after a moment in which clones would draw the same numbers.
func (id *identity) reseed(seed []byte) error {
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed))) // struct rand_pool_info
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(seed))), seed...)
	if err := ioctl(id.random, unix.RNDADDENTROPY, unsafe.Pointer(&info[0])); err != nil {
		return err
	}
	return ioctl(id.random, unix.RNDRESEEDCRNG, nil)
}

func ioctl(fd int, request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}

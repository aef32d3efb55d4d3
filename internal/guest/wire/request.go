package wire

import (
	"fmt"
	"strings"
	"time"
)

// Op is the first byte of a request. A record follows where one is named.
type Op uint8

// The operations.
const (
	OpSetup     Op = iota + 1 // Setup -> Info: mount the image, once, after boot
	OpRenew                   // Renew: give a clone its own clock, entropy and identity
	OpQuiesce                 // close every other stream and get ready for a snapshot
	OpExec                    // Exec -> Exit
	OpDial                    // Dial; after KindDone the stream is the connection
	OpNetwork                 // the stream carries Ethernet frames
	OpPrepare                 // Prepare: mount, write and remove
	OpExport                  // Export; entries follow
	OpImport                  // Import; the host sends entries
	OpLookup                  // Lookup -> Account
	OpFlush                   // Flush: end every process and put the drives in order
	OpHold                    // keep the streams, and say no more until the host does: see hold.go
	OpRefresh                 // Renew, of which only the clock and the seed count
	OpSealed                  // SealKey; the host then sends a Prepare under a Seal
	OpProcesses               // a KindEntry follows for each Process
	OpAttach                  // Attach -> Exit
	OpControl                 // Control
	OpUsage                   // -> Usage
	OpStat                    // PathRequest, as are those below -> FileInfo
	OpList                    // a KindEntry follows for each FileInfo
	OpMkdir                   // -> FileInfo
	OpMove                    // -> FileInfo
	OpRemove                  // no result
	OpWatch                   // after KindStarted, a KindEntry follows for each Event
	OpRead                    // KindData follows
	OpWrite                   // the host sends KindData, then KindEnd -> FileInfo
	OpAccept                  // PathRequest; after KindDone the stream is a connection to a Mount's socket
	OpTouch                   // Touch
	OpStandby                 // do the part of OpSetup that needs no drive, so that a snapshot can hold it
	opEnd
)

// String is the operation's name among an agent's capabilities.
func (op Op) String() string {
	names := [...]string{
		"", "setup", "renew", "park", "exec", "dial", "network", "prepare", "export", "import", "lookup", "flush", "hold", "refresh", "sealed",
		"processes", "attach", "control", "usage", "stat", "list", "mkdir", "move", "remove", "watch", "read", "write", "accept", "touch",
		"standby",
	}
	if op == 0 || int(op) >= len(names) {
		return fmt.Sprintf("operation %d", uint8(op))
	}
	return names[op]
}

// Request returns the bytes that open a stream. args may be nil.
func Request(op Op, args Record) []byte {
	c := codec{encoding: true, buf: []byte{byte(op)}}
	if args != nil {
		args.fields(&c)
	}
	return c.buf
}

// SplitRequest undoes Request.
func SplitRequest(request []byte) (Op, []byte) {
	if len(request) == 0 {
		return 0, nil
	}
	return Op(request[0]), request[1:]
}

// Setup names the drives that make the root.
type Setup struct {
	Rootfs, Scratch string
	Shm             int64
	// Step makes a root whose changes are exported as a layer.
	Step bool
	// Volumes are directories that become plain filesystems, with the image's files.
	Volumes []string
	// ModulesOffset and ModulesSize place a second filesystem on Rootfs, after the
	// image: the kernel's modules.
	ModulesOffset, ModulesSize int64
}

func (s *Setup) fields(c *codec) {
	text(c, &s.Rootfs)
	text(c, &s.Scratch)
	number(c, &s.Shm)
	flag(c, &s.Step)
	list(c, &s.Volumes, text)
	number(c, &s.ModulesOffset)
	number(c, &s.ModulesSize)
}

// Info describes an agent.
type Info struct {
	Protocol     int
	Capabilities []string
	// CPUInfo is the first processor's part of /proc/cpuinfo.
	CPUInfo string
	// LoopbackOnly says that the kernel has no tun driver.
	LoopbackOnly bool
}

func (i *Info) fields(c *codec) {
	number(c, &i.Protocol)
	list(c, &i.Capabilities, text)
	text(c, &i.CPUInfo)
	flag(c, &i.LoopbackOnly)
}

// Identities have fixed lengths, so that files holding them change in place.
const (
	HostnameLength  = 12
	MachineIDLength = 32
)

// Renew holds what no two clones may share.
type Renew struct {
	UnixNano  int64
	Seed      []byte
	Hostname  string
	MachineID string
}

func (r *Renew) fields(c *codec) {
	number(c, &r.UnixNano)
	text(c, &r.Seed)
	text(c, &r.Hostname)
	text(c, &r.MachineID)
}

// Flush may first ask the recipe's start command to end, and wait for it.
type Flush struct {
	Signal int // or 0
	Grace  time.Duration
}

func (f *Flush) fields(c *codec) {
	number(c, &f.Signal)
	number(c, &f.Grace)
}

// Dial connects to a TCP port on any of the guest's addresses.
type Dial struct{ Port int }

func (d *Dial) fields(c *codec) { number(c, &d.Port) }

// Lookup resolves USER[:GROUP] as Exec would.
type Lookup struct{ User string }

func (l *Lookup) fields(c *codec) { text(c, &l.User) }

// Account is a resolved user.
type Account struct {
	UID, GID uint32
	Groups   []uint32
	Home     string
}

func (a *Account) fields(c *codec) {
	number(c, &a.UID)
	number(c, &a.GID)
	list(c, &a.Groups, number)
	text(c, &a.Home)
}

// IsID reports whether s has the form of a sandbox's id, which is its hostname.
func IsID(s string) bool {
	return len(s) == HostnameLength && strings.Trim(s, "0123456789abcdef") == ""
}

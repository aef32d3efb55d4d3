package proc

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// stdio holds both ends of a command's standard streams.
type stdio struct {
	child    [3]uintptr
	opened   []int // child's distinct descriptors
	input    *os.File
	outputs  map[wire.Kind]*os.File
	terminal *os.File
}

// openStdio gives the streams to the command's user, who could not otherwise
// open /dev/stdout or its own terminal.
func openStdio(e *wire.Exec, owner wire.Account) (*stdio, error) {
	s := &stdio{outputs: map[wire.Kind]*os.File{}}
	var err error
	if e.Terminal {
		err = s.openTerminal(e, owner)
	} else {
		err = s.openPipes(e, owner)
	}
	if err != nil {
		s.closeChild()
		s.closeAgent()
		return nil, fmt.Errorf("opening the command's streams: %s", err.Error())
	}
	return s, nil
}

func (s *stdio) give(fd int, as ...int) {
	s.opened = append(s.opened, fd)
	for _, n := range as {
		s.child[n] = uintptr(fd)
	}
}

func (s *stdio) openPipes(e *wire.Exec, owner wire.Account) (err error) {
	if s.outputs[wire.KindData], err = s.openPipe(1, owner); err != nil {
		return err
	}
	if s.outputs[wire.KindStderr], err = s.openPipe(2, owner); err != nil {
		return err
	}
	if e.Stdin {
		s.input, err = s.openPipe(0, owner)
		return err
	}
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		s.give(null, 0)
	}
	return err
}

// openPipe makes the child's descriptor n and returns the other end.
func (s *stdio) openPipe(n int, owner wire.Account) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	if n == 0 {
		slices.Reverse(ends[:])
	}
	s.give(ends[1], n)
	err := errors.Join(unix.SetNonblock(ends[0], true), unix.Fchown(ends[0], int(owner.UID), int(owner.GID)))
	return os.NewFile(uintptr(ends[0]), "pipe"), err
}

func (s *stdio) openTerminal(e *wire.Exec, owner wire.Account) error {
	master, err := unix.Open("/dev/pts/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	s.terminal = os.NewFile(uintptr(master), "terminal")
	s.outputs[wire.KindData] = s.terminal
	if e.Stdin || e.Detach {
		s.input = s.terminal
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err = errors.Join(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0)); err != nil {
		return err
	}
	slave, err := unix.Open(fmt.Sprintf("/dev/pts/%d", number), unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	s.give(slave, 0, 1, 2)
	s.resize(e.Size)
	return unix.Fchown(slave, int(owner.UID), -1)
}

// The calls below race with the command's end, so their errors mean nothing.

func (s *stdio) resize(size wire.WindowSize) {
	if raw, err := s.terminal.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: uint16(size.Rows), Col: uint16(size.Cols)})
		})
	}
}

func (s *stdio) endInput() {
	if s.terminal != nil {
		_, _ = s.terminal.Write([]byte{4}) // Ctrl-D
	}
	s.closeInput()
}

// closeInput leaves a terminal open, since it is the output too.
func (s *stdio) closeInput() {
	if s.terminal == nil {
		_ = s.input.Close()
	}
}

func (s *stdio) closeChild() {
	for _, fd := range s.opened {
		_ = unix.Close(fd)
	}
}

func (s *stdio) closeAgent() {
	s.closeInput()
	for _, f := range s.outputs {
		_ = f.Close()
	}
}

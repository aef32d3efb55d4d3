package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
)

// acceptChannels hands each channel from the host to serve. Descriptors are
// blocking: after a restore, waking one thread is the least code that can run.
func acceptChannels(serve func(io.ReadWriteCloser)) error {
	// The kernel passes arguments that it does not know as init's environment.
	if os.Getenv("SBX_CHANNEL") == "vsock" {
		return acceptVsock(serve)
	}
	port, err := openSerial()
	if err != nil {
		return err
	}
	for {
		serve(port)
		time.Sleep(time.Millisecond)
	}
}

// acceptVsock serves each connection from the host. A snapshot resets them,
// and the listener survives it.
func acceptVsock(serve func(io.ReadWriteCloser)) error {
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("opening a vsock (the guest kernel needs CONFIG_VIRTIO_VSOCKETS): %w", err)
	}
	err = unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: vmm.AgentPort})
	if err = errors.Join(err, unix.Listen(listener, 4)); err != nil {
		return fmt.Errorf("listening on vsock: %w", err)
	}
	for {
		fd, peer, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if err != nil {
			time.Sleep(time.Millisecond)
			continue
		}
		// A process in the guest must not be able to ask for root.
		if vm, ok := peer.(*unix.SockaddrVM); !ok || vm.CID != unix.VMADDR_CID_HOST {
			_ = unix.Close(fd)
			continue
		}
		go serve(vsockConn{os.NewFile(uintptr(fd), "vsock"), fd})
	}
}

type vsockConn struct {
	*os.File
	fd int
}

// Close also wakes a blocked read or write.
func (c vsockConn) Close() error {
	return errors.Join(unix.Shutdown(c.fd, unix.SHUT_RDWR), c.File.Close())
}

// serialPort outlives each session on it.
type serialPort struct{ *os.File }

func (serialPort) Close() error { return nil }

// Read waits for a host: the port reads as empty while none is connected.
func (p serialPort) Read(b []byte) (int, error) {
	for {
		if n, err := p.File.Read(b); !errors.Is(err, io.EOF) {
			return n, err
		}
		time.Sleep(time.Millisecond)
	}
}

func openSerial() (serialPort, error) {
	for deadline := time.Now().Add(deviceWait); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		names, _ := filepath.Glob("/sys/class/virtio-ports/*/name") // the pattern is valid
		for _, file := range names {
			if name, _ := os.ReadFile(file); strings.TrimSpace(string(name)) != vmm.AgentSerial {
				continue
			}
			// Just after its node appears, opening a port can fail with ENXIO.
			node := "/dev/" + filepath.Base(filepath.Dir(file))
			if fd, err := unix.Open(node, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
				return serialPort{os.NewFile(uintptr(fd), node)}, nil
			}
		}
	}
	return serialPort{}, errors.New("no virtio-serial port appeared: the guest kernel needs CONFIG_VIRTIO_CONSOLE and CONFIG_VIRTIO_MMIO")
}

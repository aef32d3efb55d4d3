// Command init is the guest of the driver tests. It answers one-line requests
// on the agent's channel.
package main

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm"
)

func main() {
	for dir, kind := range map[string]string{"/dev": "devtmpfs", "/proc": "proc", "/sys": "sysfs"} {
		must(os.MkdirAll(dir, 0o755))
		must(unix.Mount(kind, dir, kind, 0, ""))
	}
	modules, _ := filepath.Glob("/modules/*")
	for _, path := range modules {
		code, err := os.ReadFile(path)
		must(err)
		must(unix.InitModule(code, ""))
	}
	fmt.Println("the test guest is up")
	if ports, _ := filepath.Glob("/sys/bus/virtio/drivers/virtio_console/virtio*"); len(ports) > 0 {
		serve(openPort())
		panic("the host closed the port")
	}
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0)
	must(err)
	must(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: vmm.AgentPort}))
	must(unix.Listen(listener, 8))
	for {
		if fd, _, err := unix.Accept(listener); err == nil {
			go serve(os.NewFile(uintptr(fd), "vsock"))
		}
	}
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// openPort waits for the port to appear and for the host to be connected.
func openPort() *os.File {
	for ; ; time.Sleep(5 * time.Millisecond) {
		names, _ := filepath.Glob("/dev/vport*")
		for _, name := range names {
			if fd, err := unix.Open(name, unix.O_RDWR, 0); err == nil {
				for poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}; poll[0].Revents != unix.POLLOUT; {
					_, _ = unix.Poll(poll, -1)
				}
				return os.NewFile(uintptr(fd), name)
			}
		}
	}
}

func serve(channel *os.File) {
	for lines := bufio.NewScanner(channel); lines.Scan(); {
		words := append(strings.Fields(lines.Text()), "", "", "")
		reply, err := answer(words[0], words[1], words[2])
		if err != nil {
			reply = "error: " + err.Error()
		}
		fmt.Fprintf(channel, "%q\n", reply)
	}
}

func answer(request, a, b string) (string, error) {
	switch request {
	case "read":
		data, err := os.ReadFile(a)
		return string(data), err
	case "write":
		f, err := os.OpenFile(a, os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o644)
		if err == nil {
			defer f.Close()
			_, err = f.WriteString(b)
		}
		return "", err
	case "mount":
		dir := "/" + a
		must(os.MkdirAll(dir, 0o755))
		return "", unix.Mount("/dev/"+a, dir, "ext4", map[string]uintptr{"ro": unix.MS_RDONLY}[b], "")
	case "reboot":
		return "", unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	case "crash":
		os.Exit(1)
	}
	return "pong", nil
}

package firecracker_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
)

// The test binary is a mock of Firecracker when it is run by a name such as
// fake_1.15.0_QUIRK. It has no guest: its agent echoes.
func TestMain(m *testing.M) {
	if words := strings.Split(filepath.Base(os.Args[0]), "_"); words[0] == "fake" {
		fmt.Println((&fake{version: words[1], quirk: words[2]}).run(os.Args[1:]))
		return
	}
	os.Exit(m.Run())
}

func fakePath(t testing.TB, version, quirk string) string {
	self, err := os.Executable()
	fatal.If(t, err)
	path := filepath.Join(t.TempDir(), "fake_"+version+"_"+quirk)
	fatal.If(t, os.Symlink(self, path))
	return path
}

func fakeDriver(t testing.TB, version, quirk string) vmm.Driver {
	return firecracker.New(vmm.Info{Name: firecracker.Name, Path: fakePath(t, version, quirk), Version: version})
}

// fakeCalls are the calls of Firecracker 1.15: the state that each needs, and its fields.
var fakeCalls = map[string]struct{ state, fields string }{
	"PUT machine-config":  {"new", "vcpu_count mem_size_mib smt cpu_template track_dirty_pages huge_pages"},
	"PUT cpu-config":      {"new", "kvm_capabilities cpuid_modifiers msr_modifiers"},
	"PUT boot-source":     {"new", "kernel_image_path initrd_path boot_args"},
	"PUT drives":          {"new", "drive_id path_on_host is_root_device is_read_only cache_type io_engine"},
	"PUT vsock":           {"new", "guest_cid uds_path"},
	"PUT actions":         {"new", "action_type"},
	"PUT snapshot/load":   {"new", "snapshot_path mem_backend track_dirty_pages resume_vm network_overrides"},
	"PATCH drives":        {"running", "drive_id path_on_host"},
	"PATCH vm":            {"running paused", "state"},
	"PUT snapshot/create": {"paused", "snapshot_type snapshot_path mem_file_path"},
}

type fake struct {
	version, quirk string

	mu         sync.Mutex
	state      string
	configured bool
	tracks     bool
	captures   int
	// saved is its snapshot. Like the real one's, it keeps paths.
	saved struct {
		Drives []string
		Vsock  string
		MiB    float64
	}
}

func (f *fake) run(args []string) any {
	switch {
	case args[0] == "--version":
		return "Firecracker v" + f.version + "\n\n2026-01-01T00:00:00.1 [anonymous-instance:main] exiting"
	case args[0] == "--snapshot-version":
		return "v10.0.0"
	case f.quirk == "dies":
		return "no KVM here"
	}
	time.Sleep(3 * time.Millisecond)
	listener, err := net.Listen("unix", args[slices.Index(args, "--api-sock")+1])
	if err != nil {
		return err
	}
	f.state = "new"
	return http.Serve(listener, f)
}

func (f *fake) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	text, _ := io.ReadAll(r.Body)
	fmt.Printf("%s %s %s\n", r.Method, r.URL.Path, text)
	call := r.Method + " " + r.URL.Path[1:]
	if strings.HasPrefix(r.URL.Path, "/drives/") {
		call = r.Method + " drives"
	}
	var body map[string]any
	err := errors.Join(json.Unmarshal(text, &body), f.admit(call, body))
	if err == nil {
		err = f.apply(call, body)
	}
	if err != nil {
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(map[string]string{"fault_message": err.Error()})
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

func (f *fake) admit(call string, body map[string]any) error {
	rule := fakeCalls[call]
	if !slices.Contains(strings.Fields(rule.state), f.state) || call == "PUT snapshot/load" && f.configured {
		return fmt.Errorf("%s is not allowed now", call)
	}
	f.configured = true
	for field := range body {
		if !slices.Contains(strings.Fields(rule.fields), field) {
			return fmt.Errorf("unknown field `%s`", field)
		}
	}
	return nil
}

func (f *fake) apply(call string, body map[string]any) error {
	text := func(field string) string { return fmt.Sprint(body[field]) }
	switch call {
	case "PUT machine-config":
		f.saved.MiB = body["mem_size_mib"].(float64)
	case "PUT boot-source":
		return show(text("kernel_image_path"), text("initrd_path"))
	case "PUT drives", "PATCH drives":
		f.saved.Drives = append(f.saved.Drives, text("path_on_host"))
		return show(text("path_on_host"))
	case "PUT vsock":
		f.saved.Vsock = text("uds_path")
	case "PATCH vm":
		f.state = map[string]string{"Paused": "paused", "Resumed": "running"}[text("state")]
	case "PUT snapshot/create":
		if f.tracks {
			return f.capture(text("snapshot_type"), text("mem_file_path"), text("snapshot_path"))
		}
		if f.quirk == "links" {
			return errors.Join(os.Symlink(os.Args[0], text("mem_file_path")), os.Symlink(os.Args[0], text("snapshot_path")))
		}
		state, _ := json.Marshal(f.saved)
		return errors.Join(os.WriteFile(text("snapshot_path"), state, 0o600), os.WriteFile(text("mem_file_path"), make([]byte, int(f.saved.MiB)<<20), 0o600))
	case "PUT snapshot/load":
		f.tracks = body["track_dirty_pages"] == true
		state, _ := os.ReadFile(text("snapshot_path"))
		if err := errors.Join(json.Unmarshal(state, &f.saved), show(f.saved.Drives...)); err != nil {
			return err
		}
		fallthrough
	case "PUT actions":
		return f.start()
	}
	return nil
}

// capture is that of a guest that fills page 2N with the byte N before its Nth. With
// the quirk "loses", the second fails as Firecracker's does after it has cleared its log.
func (f *fake) capture(kind, memory, state string) error {
	if err := os.WriteFile(state, nil, 0o600); err != nil {
		return err
	}
	file, err := os.Create(memory)
	if err != nil {
		return err
	}
	defer file.Close()
	if f.captures++; f.quirk == "loses" && f.captures == 2 {
		return errors.New("Cannot perform sync_all on the memory backing file: I/O error (os error 5)")
	}
	for n := 1; n <= f.captures; n++ {
		if kind == "Full" || n == f.captures {
			_, _ = file.WriteAt(bytes.Repeat([]byte{byte(n)}, 4096), int64(2*n*4096))
		}
	}
	return file.Truncate(int64(f.saved.MiB) << 20)
}

// show prints which file each name leads to.
func show(names ...string) error {
	for _, name := range names {
		path, err := filepath.EvalSymlinks(name)
		if err != nil {
			return err
		}
		fmt.Println("opened", path)
	}
	return nil
}

// start runs an agent that listens after 5 ms.
func (f *fake) start() error {
	f.state = "running"
	listener, err := net.Listen("unix", f.saved.Vsock)
	if err != nil {
		return err
	}
	go func() {
		for ready := time.Now().Add(5 * time.Millisecond); ; {
			conn, _ := listener.Accept()
			line, _ := bufio.NewReader(conn).ReadString('\n')
			fmt.Print("vsock ", line)
			if line != fmt.Sprintf("CONNECT %d\n", vmm.AgentPort) || time.Now().Before(ready) || f.quirk == "deaf" {
				conn.Close()
				continue
			}
			fmt.Fprint(conn, "OK 1073741824\n\"greeting\"\n")
			go io.Copy(conn, conn) //nolint:errcheck // until the fake ends
		}
	}()
	return nil
}

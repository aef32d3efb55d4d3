package host_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
)

// These types moved to package sandbox, which apidiff takes for a change. This
// file names each field, method and constant that they were released with, at
// its released type, and each function that takes or gives one.

var (
	_ func(string) (host.Port, error)                    = host.ParsePort
	_ func(string) (host.Secret, error)                  = host.ParseSecret
	_ func(host.Secret, fmt.State, rune)                 = host.Secret.Format
	_ func(host.StartOptions) (host.StartOptions, error) = host.StartOptions.Bind
	_ struct{ Rows, Cols int }                           = host.WindowSize{}

	_ interface {
		Start(context.Context, string, host.StartOptions) (*host.Sandbox, error)
		Resolve(context.Context, string, host.StartOptions) (string, error)
		Sandboxes() ([]host.SandboxInfo, error)
	} = (*host.Host)(nil)
	_ interface {
		Claim(context.Context, host.StartOptions) (*host.Sandbox, error)
		ClaimWarm(context.Context, string, host.StartOptions) (*host.Sandbox, error)
		Status() host.PoolStatus
	} = (*host.Pool)(nil)
	_ interface {
		Claim(context.Context, string, host.StartOptions) (*client.Sandbox, error)
		ClaimWarm(context.Context, string, string, host.StartOptions) (*client.Sandbox, error)
		Pools(context.Context) ([]host.PoolStatus, error)
		Refresh(context.Context) ([]host.PoolStatus, error)
		Sandboxes(context.Context) ([]host.SandboxInfo, error)
	} = (*client.Client)(nil)
	_ = []interface {
		Info() host.SandboxInfo
		Exec(context.Context, host.Command) (host.Exit, error)
		Forward(context.Context, host.Port) (host.Port, error)
		Changes(context.Context) ([]host.Change, error)
	}{(*host.Sandbox)(nil), (*client.Sandbox)(nil)}

	// These could be compared, and so be keys.
	_ map[struct {
		host.Port
		host.Phase
		host.PoolStatus
		host.Terminal
		host.Exit
		host.Change
	}]bool
)

// is compiles only if field has exactly the type of value.
func is[T any](field *T, value T) { *field = value }

func TestMovedTypesKeepTheirFieldsAndTheirJSON(t *testing.T) {
	port := host.Port{Address: string("a:1"), Guest: int(2)}
	var secret host.Secret
	for _, text := range []*string{&secret.ID, &secret.File, &secret.Env, &secret.Command, &secret.Dir} {
		*text = "s"
	}
	is(&secret.Value, []byte("v"))
	is(&secret.TTL, time.Duration(1))
	is(&secret.Environ, []string{"A=1"})
	options := host.StartOptions{
		Lazy: true, NoFill: true, Env: []string{"A=1"}, User: string("u"), Workdir: string("w"), Ports: []host.Port{port},
		Allow: []string{"h"}, AuditLog: string("l"), Secrets: []host.Secret{secret}, Project: string("p"), ProjectWritable: true,
		AllowHome: true, State: string("v"), StateSize: int64(3), TTL: time.Duration(4), Ephemeral: true,
	}
	day := time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC)
	info := host.SandboxInfo{
		ID: string("i"), Template: string("t"), Digest: string("d"), CachedTag: true, State: host.State("s"), Reason: string("r"),
		VMM: string("q"), PID: int(1), VMMPID: int(2), Started: day, Expires: day, Ports: []host.Port{port},
		Phases: []host.Phase{{Name: string("n"), Took: time.Duration(3)}},
	}
	pool := host.PoolStatus{
		Template: string("t"), Digest: string("d"), Lazy: true, Ready: true, Size: int(1), Idle: int(2), Stale: int(3),
		Hits: int64(4), Misses: int64(5), Failures: int64(6), Error: string("e"),
	}
	command := host.Command{Argv: []string{}, Env: []string{}, User: string(""), Workdir: string(""), MaxOutput: int64(1), Terminal: &host.Terminal{}}
	is[io.Reader](&command.Stdin, nil)
	is[io.Writer](&command.Stdout, nil)
	is[io.Writer](&command.Stderr, nil)
	is[<-chan syscall.Signal](&command.Signals, nil)
	is(&command.Terminal.Size, host.WindowSize{Rows: 1, Cols: 2})
	is[<-chan host.WindowSize](&command.Terminal.Resize, nil)

	for want, value := range map[string]any{
		`{"lazy":true,"noFill":true,"env":["A=1"],"user":"u","workdir":"w","ports":[{"address":"a:1","guest":2}],"allow":["h"],"auditLog":"l",` +
			`"secrets":[{"id":"s","file":"s","env":"s","command":"s","value":"dg==","ttl":1,"dir":"s","environ":["A=1"]}],` +
			`"project":"p","projectWritable":true,"allowHome":true,"state":"v","stateSize":3,"ttl":4}`: options,
		`{"id":"i","template":"t","digest":"d","cachedTag":true,"state":"s","reason":"r","vmm":"q","pid":1,"vmmPid":2,"started":"2026-01-02T00:00:00Z",` +
			`"expires":"2026-01-02T00:00:00Z","ports":[{"address":"a:1","guest":2}],"phases":[{"name":"n","durationNanos":3}]}`: info,
		`{"template":"t","digest":"d","lazy":true,"ready":true,"size":1,"idle":2,"stale":3,"hits":4,"misses":5,"failures":6,"error":"e"}`: pool,
		`{"code":1,"outOfMemory":true,"diskFull":true}`: host.Exit{Code: int(1), OutOfMemory: true, DiskFull: true},
		`{"path":"p","kind":"k","dir":true}`:            host.Change{Path: string("p"), Kind: host.ChangeKind("k"), Dir: true},
		`["starting","warm","running","failed"]`:        []host.State{host.StateStarting, host.StateWarm, host.StateRunning, host.StateFailed},
		`["added","modified","deleted"]`:                []host.ChangeKind{host.Added, host.Modified, host.Deleted},
	} {
		if got, err := json.Marshal(value); string(got) != want {
			t.Errorf("%T is\n%s, %v; it was released as\n%s", value, got, err, want)
		}
	}
}

func TestTheClientLinksNoHost(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "./client").Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, heavy := range []string{"sbxkit/host\n", "sbxkit/registry\n", "/supervisor\n", "/lazyfs\n", "gvisor"} {
		if bytes.Contains(out, []byte(heavy)) {
			t.Errorf("host/client links %q", heavy)
		}
	}
}

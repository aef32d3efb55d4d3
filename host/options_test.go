package host_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/registry"
)

func TestParsePort(t *testing.T) {
	for text, want := range map[string]host.Port{
		"9222":             {Address: "127.0.0.1:9222", Guest: 9222},
		"8080:80/TCP":      {Address: "127.0.0.1:8080", Guest: 80},
		"0:80":             {Address: "127.0.0.1:0", Guest: 80},
		"0.0.0.0:8080:80":  {Address: "0.0.0.0:8080", Guest: 80},
		"127.0.0.2::80":    {Address: "127.0.0.2:0", Guest: 80},
		"[::1]:8080:65535": {Address: "[::1]:8080", Guest: 65535},
	} {
		if got, err := host.ParsePort(text); got != want || err != nil {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "0", "53/udp", "80:", "70000:80", "80:70000", "web:80", "::1:80:80"} {
		if _, err := host.ParsePort(text); !errors.Is(err, host.ErrInvalidOption) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestBindRefuses(t *testing.T) {
	secret := host.Secret{ID: "a", Value: []byte("hunter2")}
	for want, opts := range map[string]host.StartOptions{
		"--lazy":         {NoFill: true},
		"--project":      {ProjectWritable: true},
		"--state":        {StateSize: 1 << 30},
		"negative":       {TTL: -1},
		"KEY=VALUE":      {Env: []string{"hunter2"}},
		"two secrets":    {Secrets: []host.Secret{secret, secret}},
		"my/volume":      {State: "my/volume"},
		"no such file":   {Project: t.TempDir() + "/absent"},
		"--allow-home":   {Project: "/"},
		"/dev/stderr":    {AuditLog: "/dev/stderr"},
		"regular file":   {AuditLog: t.TempDir()},
		"over the limit": {Env: []string{"A=" + strings.Repeat("a", 1<<20)}},
		"169.254":        {Allow: []string{"169.254.169.254"}},
	} {
		_, err := opts.Bind()
		if !errors.Is(err, host.ErrInvalidOption) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want a word on %q, got %v", want, err)
		}
	}
	if text := fmt.Sprintf("%s %+v", secret, host.StartOptions{Secrets: []host.Secret{secret}}); strings.Contains(text, "hunter2") {
		t.Errorf("a secret prints as %s", text)
	}
}

func FuzzParsePort(f *testing.F) {
	f.Add("[::1]:8080:80/TCP")
	f.Fuzz(func(t *testing.T, text string) {
		port, err := host.ParsePort(text)
		if err != nil {
			return
		}
		if again, err := host.ParsePort(fmt.Sprintf("%s:%d", port.Address, port.Guest)); err != nil || again != port {
			t.Errorf("%+v came back as %+v, %v", port, again, err)
		}
	})
}

func FuzzReadWanted(f *testing.F) {
	f.Add("deadline: 1m\ntemplates:\n  - web:v1\n  - {ref: 's3://bucket/db:v2', warm: all, pool: 2}\n")
	path := filepath.Join(f.TempDir(), "wanted.yaml")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		wanted, err := host.ReadWanted(path)
		if err != nil {
			if !strings.Contains(err.Error(), path) {
				t.Errorf("an error with no place: %v", err)
			}
			return
		}
		for _, template := range wanted.Templates {
			if _, err := registry.ParseRef(template.Ref); err != nil || template.Pool < 0 {
				t.Errorf("accepted %+v: %v", template, err)
			}
		}
	})
}

package envfile_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/envfile"
)

func read(t *testing.T, text string) ([]string, error) {
	path := filepath.Join(t.TempDir(), "env")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return envfile.Read(path)
}

func TestRead(t *testing.T) {
	t.Setenv("OURS", "mine")
	got, err := read(t, "\ufeff# note\r\nA=a b=c $d\r\n\r\nexport B = \"x # y\" # why\r\nC='$x'\r\nOURS\r\nUNSET_HERE\r\nD=\r\nE=\"a\" and \"b\"")
	want := []string{"A=a b=c $d", "B=x # y", "C=$x", "OURS=mine", "D=", `E="a" and "b"`}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestBadLineIsNamedButNotQuoted(t *testing.T) {
	for _, line := range []string{"KEY: hunter2", "=hunter2", `KEY="hunter2`} {
		_, err := read(t, "A=1\n"+line+"\n")
		if err == nil || !strings.Contains(err.Error(), "env:2:") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", line, err)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add("\ufeff# note\r\nexport A='b c' # d\r\nPATH\n")
	path := filepath.Join(f.TempDir(), "env")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		env, err := envfile.Read(path)
		if err != nil && !strings.Contains(err.Error(), path) {
			t.Errorf("an error with no place: %v", err)
		}
		for _, pair := range env {
			if key, _, ok := strings.Cut(pair, "="); !ok || key == "" {
				t.Errorf("got %q", pair)
			}
		}
	})
}

package project

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestWhatIsSwappedAfterTheScanIsNotFollowed(t *testing.T) {
	outside := t.TempDir()
	if err := os.WriteFile(outside+"/f", []byte("secret"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, swap := range map[string]func(dir string) error{
		"file to link":      func(dir string) error { return os.Symlink(outside+"/f", dir+"/d/f") },
		"file to FIFO":      func(dir string) error { return syscall.Mkfifo(dir+"/d/f", 0o600) },
		"directory to link": func(dir string) error { return errors.Join(os.Remove(dir+"/d"), os.Symlink(outside, dir+"/d")) },
	} {
		dir := t.TempDir()
		root, openErr := openRoot(dir, false)
		out, createErr := os.Create(t.TempDir() + "/drive")
		if err := errors.Join(openErr, createErr, os.Mkdir(dir+"/d", 0o700), os.WriteFile(dir+"/d/f", nil, 0o600)); err != nil {
			t.Fatal(err)
		}
		tree, err := scan(t.Context(), root, nil)
		if err := errors.Join(err, os.Remove(dir+"/d/f"), swap(dir)); err != nil {
			t.Fatal(err)
		}
		if _, err := build(t.Context(), out, root, tree, Options{}); !errors.Is(err, errChanged) {
			t.Errorf("%s: %v", name, err)
		}
		root.Close()
		out.Close()
	}
}

func TestAFreshFileIsNotSettled(t *testing.T) {
	for _, c := range []struct {
		ctime time.Time
		age   time.Duration
		want  bool
	}{
		{time.Unix(9, 5), time.Millisecond, false}, {time.Unix(9, 5), time.Second, true},
		{time.Unix(9, 0), time.Second, false}, {time.Unix(9, 5), -time.Minute, false},
	} {
		tree := entry{mode: syscall.S_IFDIR, children: []entry{{mode: syscall.S_IFREG, ctime: c.ctime.UnixNano()}}}
		if _, settled := tree.stamp(c.ctime.Add(c.age)); settled != c.want {
			t.Errorf("%+v: got %v", c, settled)
		}
	}
}

// slowMatch is what a rule means.
func slowMatch(parts, names []string) bool {
	switch {
	case len(parts) == 0:
		return len(names) == 0
	case parts[0] == "**":
		return slowMatch(parts[1:], names) || len(names) > 0 && slowMatch(parts, names[1:])
	}
	return len(names) > 0 && matchName(parts[0], names[0]) && slowMatch(parts[1:], names[1:])
}

func FuzzIgnore(f *testing.F) {
	f.Add("a/**/b/**\n!*.[ch]\n\\ \n/", "a/x/b/b/y.c")
	f.Fuzz(func(t *testing.T, text, path string) {
		rules, _ := parseRules([]byte(text), 0)
		names := strings.Split(path, "/")
		for _, r := range rules {
			if len(r.parts)+len(names) < 20 && r.matches(names) != slowMatch(r.parts, names) {
				t.Errorf("%q on %q: got %v", r.parts, names, r.matches(names))
			}
		}
	})
}

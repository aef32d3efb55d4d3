package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"testing"
)

func TestAFileAppearsWholeOrNotAtAll(t *testing.T) {
	for name, create := range map[string]func(string) (*File, error){"unnamed": Create, "fall-back": createNamed} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, step := range []struct {
				content string
				finish  func(f *File, path string) error
				err     error
				want    string
			}{
				{"first", (*File).Replace, nil, "first"},
				{"dropped", func(*File, string) error { return nil }, nil, "first"},
				{"refused", (*File).Link, fs.ErrExist, "first"},
				{"second", (*File).Replace, nil, "second"},
			} {
				f, err := create(dir)
				if err == nil {
					_, err = f.WriteString(step.content)
				}
				if err != nil {
					t.Fatal(err)
				}
				err = step.finish(f, dir+"/f")
				f.Close()
				got, _ := os.ReadFile(dir + "/f")
				if entries, _ := os.ReadDir(dir); !errors.Is(err, step.err) || string(got) != step.want || len(entries) != 1 {
					t.Errorf("%s: %v; the file has %q, and the directory %v", step.content, err, got, entries)
				}
			}
		})
	}
}

func TestWriteKeepsASymlink(t *testing.T) {
	dir := t.TempDir()
	err := errors.Join(WriteBytes(dir+"/f", nil), os.Symlink("f", dir+"/link"), WriteBytes(dir+"/link", []byte("new")))
	if got, _ := os.ReadFile(dir + "/f"); err != nil || string(got) != "new" {
		t.Errorf("its target has %q: %v", got, err)
	}
}

// Package atomicfile writes files that appear whole or not at all. Those that
// are flushed also leave nothing behind when the process is killed.
package atomicfile

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// File is a file that has no name yet. Close discards it unless it was given one.
type File struct {
	*os.File
	dir  string
	temp string // its name meanwhile, where a file cannot be without one
}

// Create makes a file on dir's filesystem, open for reading and writing.
func Create(dir string) (*File, error) {
	if f, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o666); err == nil {
		if _, err := os.Stat(procPath(f)); err == nil {
			return &File{File: f, dir: dir}, nil
		}
		f.Close()
	}
	return createNamed(dir)
}

func createNamed(dir string) (*File, error) {
	temp := tempName(dir)
	f, err := os.OpenFile(temp, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, fmt.Errorf("creating a file in %s: %w", dir, errors.Unwrap(err))
	}
	return &File{File: f, dir: dir, temp: temp}, nil
}

// Write replaces the file at path, or that a symlink there leads to, with one
// that fill writes.
func Write(path string, fill func(*os.File) error) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s exists and is not a regular file: name a file to write", path)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	f, err := Create(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer f.Close()
	if err := fill(f.File); err != nil {
		return err
	}
	return f.Replace(path)
}

// WriteBytes replaces the file at path with one that holds data.
func WriteBytes(path string, data []byte) error {
	return Write(path, func(f *os.File) error {
		_, err := f.Write(data)
		return err
	})
}

// WriteUnflushed replaces a small private file, making its directory if need be.
// It never waits for the disk, so a power cut may leave the file damaged. The
// name of what a kill leaves behind begins with a dot.
func WriteUnflushed(path string, data []byte) error {
	temp := tempName(filepath.Dir(path))
	defer os.Remove(temp)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(temp, data, 0o600); err != nil {
		return err
	}
	// ext4 would flush a file that is renamed over another.
	if unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	return os.Rename(temp, path)
}

// WriteJSON is WriteUnflushed for a record. A reader must allow for a damaged one.
func WriteJSON(path string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return WriteUnflushed(path, data)
}

// WriteLastingJSON is WriteJSON for a record that must outlast a power cut.
func WriteLastingJSON(path string, record any) error {
	return Write(path, func(f *os.File) error { return errors.Join(f.Chmod(0o600), json.NewEncoder(f).Encode(record)) })
}

// ReadJSON decodes the record at path.
func ReadJSON(path string, record any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, record)
}

// Path opens the file again, in this process.
func (f *File) Path() string { return cmp.Or(f.temp, procPath(f.File)) }

// Link flushes the file and names it path. If that exists, the error is fs.ErrExist.
func (f *File) Link(path string) error {
	if err := f.Sync(); err != nil {
		return err
	}
	if f.temp != "" {
		return os.Link(f.temp, path)
	}
	if err := unix.Linkat(unix.AT_FDCWD, procPath(f.File), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW); err != nil {
		return &fs.PathError{Op: "link", Path: path, Err: err}
	}
	return nil
}

// Replace flushes the file and puts it in the place of whatever is at path.
func (f *File) Replace(path string) error {
	if f.temp == "" {
		if err := f.Link(path); !errors.Is(err, fs.ErrExist) {
			return err
		}
		temp := tempName(f.dir)
		if err := f.Link(temp); err != nil {
			return err
		}
		f.temp = temp
	} else if err := f.Sync(); err != nil {
		return err
	}
	return os.Rename(f.temp, path)
}

// Abandon says that the file will never be named, so that not even Close is
// needed for it to go.
func (f *File) Abandon() {
	if f.temp != "" {
		os.Remove(f.temp)
		f.temp = ""
	}
}

// Close closes the file.
func (f *File) Close() error {
	f.Abandon()
	return f.File.Close()
}

func procPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

func tempName(dir string) string { return filepath.Join(dir, ".partial-"+rand.Text()) }

// Flush puts a file, or a directory's entries, on the disk.
func Flush(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

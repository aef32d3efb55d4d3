// Package sparse reads and copies files without touching their holes.
package sparse

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
)

// Range is a run of bytes in a file.
type Range struct {
	Offset, Length int64
}

// End is the offset just past the range.
func (r Range) End() int64 { return r.Offset + r.Length }

// Data yields the ranges of f that are not holes, in order. They may still
// hold zeros: a filesystem that does not track holes gives one range. Data
// moves f's offset, so read with ReadAt.
func Data(f *os.File) iter.Seq2[Range, error] {
	return func(yield func(Range, error) bool) {
		for offset := int64(0); ; {
			start, err := f.Seek(offset, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				return
			}
			if err == nil {
				offset, err = f.Seek(start, unix.SEEK_HOLE)
			}
			if err != nil {
				yield(Range{}, err)
				return
			}
			if !yield(Range{start, offset - start}, nil) {
				return
			}
		}
	}
}

// Copy makes dst a copy of src that only its owner can read and write: a
// reflink where the filesystem has them, else a copy that keeps the holes. It
// replaces what dst held, and leaves no dst when it fails.
func Copy(dst, src string) error {
	return duplicate(dst, src, func(out, in *os.File) error {
		if reflink(out, in) == nil {
			return nil
		}
		return copyData(out, in)
	})
}

// Clone is Copy by reflink only, so it takes the same time at any size. Where
// there are no reflinks its error wraps errors.ErrUnsupported.
func Clone(dst, src string) error { return duplicate(dst, src, reflink) }

func duplicate(dst, src string, fill func(out, in *os.File) error) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	if flock.IsAt(in, dst) {
		return fmt.Errorf("copying %s to %s: they are the same file", src, dst)
	}
	out, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(fill(out, in), out.Close()); err != nil {
		os.Remove(dst)
		return fmt.Errorf("copying %s to %s: %w", src, dst, err)
	}
	return nil
}

func reflink(out, in *os.File) error {
	err := unix.IoctlFileClone(int(out.Fd()), int(in.Fd()))
	if errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOTTY) {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	return err
}

func copyData(out, in *os.File) error {
	info, err := in.Stat()
	if err != nil {
		return err
	}
	if OnFUSE(in) {
		return errors.Join(copyNonZero(out, in, info.Size()), out.Truncate(info.Size()))
	}
	for r, err := range Data(in) {
		if err == nil {
			err = CopyRange(out, in, r)
		}
		if err != nil {
			return err
		}
	}
	return out.Truncate(info.Size())
}

// CopyRange copies part of in to the same offset of out, and moves both files' offsets.
func CopyRange(out, in *os.File, r Range) error {
	if _, err := in.Seek(r.Offset, io.SeekStart); err != nil {
		return err
	}
	if _, err := out.Seek(r.Offset, io.SeekStart); err != nil {
		return err
	}
	// Between two files this is copy_file_range: the bytes stay in the kernel.
	_, err := io.CopyN(out, in, r.Length)
	return err
}

// OnFUSE reports whether f is served by a process, which may not show its holes.
func OnFUSE(f *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(f.Fd()), &fs) == nil && fs.Type == unix.FUSE_SUPER_MAGIC
}

// copyNonZero makes holes of its own, for a file whose filesystem shows none.
func copyNonZero(out, in *os.File, size int64) error {
	const step = 64 << 10
	buf, zeros := make([]byte, step), make([]byte, step)
	for offset := int64(0); offset < size; offset += step {
		data := buf[:min(step, size-offset)]
		_, err := in.ReadAt(data, offset)
		if err == nil && !bytes.Equal(data, zeros[:len(data)]) {
			_, err = out.WriteAt(data, offset)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

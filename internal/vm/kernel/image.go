package kernel

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/sbxkit/sbxkit/internal/base/decompress"
)

// maxFile bounds a kernel or a module, packed or not. It leaves room for debug symbols.
const maxFile = 768 << 20

// usualFile is more than a distribution's kernel unpacks to.
const usualFile = 96 << 20

// maxWrappers bounds how often a kernel may be compressed or wrapped.
const maxWrappers = 3

var errNotKernel = errors.New("not a vmlinux, a vmlinuz or a .deb")

// readImage returns the kernel at path as both VMMs take it: an ELF file on
// x86 and an Image on arm64.
func readImage(path string) ([]byte, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	image, arch, err := unwrap(data)
	if err != nil {
		return nil, err
	}
	if arch != runtime.GOARCH {
		return nil, fmt.Errorf("it is for %s, and this machine is %s", arch, runtime.GOARCH)
	}
	return image, nil
}

func unwrap(data []byte) (image []byte, arch string, err error) {
	for range maxWrappers + 1 {
		at := func(offset int, magic string) bool {
			return len(data) > 0x250 && bytes.HasPrefix(data[offset:], []byte(magic))
		}
		word := func(offset int) int64 { return int64(binary.LittleEndian.Uint32(data[offset:])) }
		switch {
		case at(0, elf.ELFMAG):
			if machine := elf.Machine(binary.LittleEndian.Uint16(data[18:])); machine != elf.EM_X86_64 {
				return nil, "", fmt.Errorf("it is an ELF file for %s: give an x86-64 vmlinux or an arm64 Image", machine)
			}
			return data, "amd64", nil
		case at(0x38, "ARM\x64"):
			return data, "arm64", nil
		case at(0x202, "HdrS"): // bzImage
			data, err = inflateAt(data, (int64(data[0x1f1])+1)*512+word(0x248), word(0x24c))
		case at(4, "zimg"): // EFI zboot
			data, err = inflateAt(data, word(8), word(12))
		case decompress.Detect(data) != decompress.None:
			data, err = inflate(data)
		default:
			err = errNotKernel
		}
		if err != nil {
			return nil, "", err
		}
	}
	return nil, "", errNotKernel
}

// inflateAt unpacks the payload of a self-extracting kernel.
func inflateAt(data []byte, offset, length int64) ([]byte, error) {
	if length < 8 || offset+length > int64(len(data)) {
		return nil, errors.New("the file is cut short")
	}
	payload := data[offset : offset+length]
	switch decompress.Detect(payload) {
	case decompress.None:
		return nil, errors.New("its compression is not gzip, bzip2, xz, lz4 or zstd: give the vmlinux instead")
	case decompress.Gzip:
	default:
		// bzImage appends the unpacked size, as gzip does by itself.
		if bytes.HasPrefix(data[0x202:], []byte("HdrS")) {
			payload = payload[:length-4]
		}
	}
	return inflate(payload)
}

// releaseOf returns what uname -r prints under the kernel in image.
func releaseOf(image []byte) string {
	for found := true; found; {
		_, image, found = bytes.Cut(image, []byte("Linux version "))
		release, _, ok := bytes.Cut(image[:min(len(image), 66)], []byte(" ("))
		if ok && len(release) > 0 && '1' <= release[0] && release[0] <= '9' && !bytes.ContainsAny(release, "/ \x00") {
			return string(release)
		}
	}
	return ""
}

func inflate(packed []byte) ([]byte, error) {
	return readAll(func() (io.Reader, error) {
		r, err := decompress.Reader(bytes.NewReader(packed))
		if err != nil {
			return nil, fmt.Errorf("decompressing: %w", err)
		}
		return r, nil
	})
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readAll(func() (io.Reader, error) { return io.NewSectionReader(f, 0, maxFile+1), nil })
}

// readAll reads an unusually large file twice, first to count it, so that a bomb
// is refused without being held.
func readAll(open func() (io.Reader, error)) ([]byte, error) {
	r, err := open()
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(r, usualFile))
	if err != nil || len(data) < usualFile {
		return data, err
	}
	rest, err := io.Copy(io.Discard, io.LimitReader(r, maxFile-usualFile+1))
	if usualFile+rest > maxFile {
		return nil, fmt.Errorf("it is larger than %d MiB: strip its debug symbols", maxFile>>20)
	}
	if err == nil {
		r, err = open()
	}
	if err != nil {
		return nil, err
	}
	data = make([]byte, usualFile+rest)
	_, err = io.ReadFull(r, data)
	return data, err
}

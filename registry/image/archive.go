package image

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs"
)

const (
	dockerManifestFile = "manifest.json"
	maxMembers         = 50_000
)

// archive is a tar file whose members are read in place. The file stays open
// for as long as anything refers to it.
type archive struct {
	file    io.ReaderAt
	members map[string]member
}

type member struct {
	offset, size int64
	link         string // Docker stores a layer that repeats as a symlink
}

func openArchive(ctx context.Context, path, spoolDir string) (*archive, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil && info.IsDir() {
		err = fmt.Errorf("it is a directory: for an OCI layout, write oci:%s", path)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	r := bufio.NewReader(f)
	if decompress.Peek(r) == decompress.None && info.Mode().IsRegular() {
		return indexArchive(f, info.Size())
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { f.Close() })()
	return spoolArchive(r, cmp.Or(spoolDir, os.TempDir()))
}

// spoolArchive makes a file with no name out of a pipe or a compressed archive.
func spoolArchive(r *bufio.Reader, dir string) (*archive, error) {
	plain, err := decompress.Reader(r)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	spool, err := atomicfile.Create(dir)
	if err != nil {
		return nil, err
	}
	spool.Abandon()
	size, err := io.Copy(spool, io.LimitReader(plain, rootfs.MaxUnpacked+1))
	if size > rootfs.MaxUnpacked {
		err = fmt.Errorf("it is %w of %s", rootfs.ErrLimit, units.FormatSize(rootfs.MaxUnpacked))
	}
	if err != nil {
		spool.Close()
		return nil, fmt.Errorf("unpacking the archive: %w", err)
	}
	return indexArchive(spool, size)
}

func indexArchive(file io.ReaderAt, size int64) (*archive, error) {
	a := &archive{file: file, members: map[string]member{}}
	section := io.NewSectionReader(file, 0, size)
	entries := tar.NewReader(section)
	for range maxMembers {
		hdr, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return a, nil
		}
		if err != nil {
			return nil, fmt.Errorf("reading the archive: %w", err)
		}
		if len(hdr.Name)+len(hdr.Linkname) > 1024 {
			continue // no part of an image has such a name
		}
		name := path.Join("/", hdr.Name)
		switch hdr.Typeflag {
		case tar.TypeReg:
			offset, _ := section.Seek(0, io.SeekCurrent)
			a.members[name] = member{offset: offset, size: hdr.Size}
		case tar.TypeSymlink:
			a.members[name] = member{link: path.Join(path.Dir(name), hdr.Linkname)}
		case tar.TypeLink:
			a.members[name] = member{link: path.Join("/", hdr.Linkname)}
		}
	}
	return nil, fmt.Errorf("the archive has more than %d members, so it is not an image", maxMembers)
}

func (a *archive) section(name string) (*io.SectionReader, error) {
	m, ok := a.members[path.Join("/", name)]
	if m.link != "" {
		m, ok = a.members[m.link]
	}
	if !ok || m.link != "" {
		return nil, fmt.Errorf("%.200q in the archive: %w", name, fs.ErrNotExist)
	}
	return io.NewSectionReader(a.file, m.offset, m.size), nil
}

func (a *archive) open(name string) (io.ReadCloser, error) {
	r, err := a.section(name)
	return io.NopCloser(r), err
}

// dockerEntry is one image in a Docker archive's manifest.json.
type dockerEntry struct {
	Config   string
	RepoTags []string
	Layers   []string
}

func openDockerArchive(a *archive, which, arch string) (*Image, error) {
	var entries []dockerEntry
	if _, err := readJSONFile(a, dockerManifestFile, &entries); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("it is not the output of `docker save` (for an OCI archive, write oci-archive:FILE): %w", err)
	} else if err != nil {
		return nil, err
	}
	entry, err := chooseEntry(entries, which)
	if err != nil {
		return nil, err
	}
	img := &Image{}
	if img.RawConfig, err = readJSONFile(a, entry.Config, &img.Config); err != nil {
		return nil, err
	}
	if want := digestInName(entry.Config); want != "" && want != digest.FromBytes(img.RawConfig) {
		return nil, fmt.Errorf("its configuration %s is %w", want, ErrCorrupt)
	}
	if !runsOn(img.Config.Platform, arch) {
		return nil, wrongPlatform([]string{platformName(img.Config.Platform)}, arch)
	}
	if _, err := img.withLayers(make([]Layer, len(entry.Layers))); err != nil {
		return nil, err
	}
	for i, name := range entry.Layers {
		if err := a.describe(&img.Layers[i], name); err != nil {
			return nil, err
		}
	}
	return img.sealed()
}

func chooseEntry(entries []dockerEntry, which string) (dockerEntry, error) {
	if which == "" && len(entries) == 1 {
		return entries[0], nil
	}
	var tags []string
	for i, entry := range entries {
		if which == "@"+strconv.Itoa(i) {
			return entry, nil
		}
		for _, tag := range entry.RepoTags {
			if which != "" && fullName(tag) == fullName(which) {
				return entry, nil
			}
			tags = append(tags, tag)
		}
	}
	return dockerEntry{}, fmt.Errorf("say which of its %d images to use, as FILE:REPO:TAG or FILE:@0; it has %s", len(entries), quoteAll(tags))
}

// fullName makes debian and docker.io/library/debian:latest the same.
func fullName(s string) string {
	if tag, err := name.NewTag(s); err == nil {
		return tag.Name()
	}
	return s
}

// describe completes a layer that has its DiffID, since manifest.json only names files.
func (a *archive) describe(l *Layer, name string) error {
	section, err := a.section(name)
	if err != nil {
		return err
	}
	r := bufio.NewReader(section)
	l.Size, l.MediaType = section.Size(), sniff(r)
	l.open = func() (io.ReadCloser, error) { return a.open(name) }
	if l.MediaType == ocispec.MediaTypeImageLayer {
		l.Digest = l.DiffID
		return l.Digest.Validate()
	}
	if l.Digest = digestInName(name); l.Digest == "" {
		l.Digest, err = digest.FromReader(r)
	}
	return err
}

// digestInName reads the names that Docker and crane give to blobs. It leaves
// HEX.tar alone: there the digest is that of the uncompressed layer.
func digestInName(name string) digest.Digest {
	hex := strings.TrimPrefix(path.Base(name), "sha256:")
	d := digest.NewDigestFromEncoded(digest.SHA256, strings.TrimSuffix(strings.TrimSuffix(hex, ".json"), ".tar.gz"))
	if d.Validate() != nil {
		return ""
	}
	return d
}

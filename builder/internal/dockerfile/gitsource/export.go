package gitsource

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/buildkit/util/gitutil"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs"
)

const (
	maxRepositories = 256 // one and its submodules
	maxSize         = 64 * units.GiB
)

// export is one run of Export.
type export struct {
	*Client
	source              *Source
	out                 *tar.Writer
	repositories, files int
	size                int64
}

// Export writes the files of a commit and of its submodules as a tar.
func (c *Client) Export(ctx context.Context, s *Source, commit Commit, w io.Writer) error {
	e := &export{Client: c, source: s, out: tar.NewWriter(w)}
	return cmp.Or(e.add(ctx, s.remote, commit, "."), e.out.Close())
}

func (e *export) add(ctx context.Context, remote *gitutil.GitURL, commit Commit, dir string) error {
	if e.repositories++; e.repositories > maxRepositories {
		return refusedf("it is over the limit of %d submodules: add ?submodules=false to its address", maxRepositories)
	}
	r, err := e.open(ctx, remote, e.source)
	if err != nil {
		return err
	}
	defer r.close()
	if err := r.fetch(ctx, commit); err != nil {
		return err
	}
	if err := e.addFiles(ctx, r, commit.hash, dir); err != nil {
		return err
	}
	if e.source.submodules {
		if err := e.addSubmodules(ctx, r, commit.hash, dir); err != nil {
			return err
		}
	}
	if e.source.keepGit {
		return e.addGitDir(ctx, r, commit.hash, path.Join(dir, ".git"))
	}
	return nil
}

func (e *export) addFiles(ctx context.Context, r *repository, hash, dir string) error {
	// These two attributes would make an archive differ from a checkout.
	info := filepath.Join(r.dir, "info")
	if err := cmp.Or(os.MkdirAll(info, 0o755), os.WriteFile(filepath.Join(info, "attributes"), []byte("* -export-ignore -export-subst\n"), 0o644)); err != nil {
		return err
	}
	defer os.RemoveAll(info)
	cmd, stderr := r.command(ctx, "archive", "--format=tar", hash)
	archive, err := cmd.StdoutPipe()
	if err = cmp.Or(err, cmd.Start()); err != nil {
		return err
	}
	if err := e.copyEntries(tar.NewReader(archive), dir); err != nil {
		_, _ = cmd.Cancel(), cmd.Wait() // its end is our doing
		return err
	}
	_, _ = io.Copy(io.Discard, archive) // padding
	if err := cmd.Wait(); err != nil {
		return r.explain(ctx, "archive", stderr, err)
	}
	return nil
}

func (e *export) copyEntries(in *tar.Reader, dir string) error {
	for {
		header, err := in.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case header.Typeflag != tar.TypeXGlobalHeader:
			if err := e.put(header, path.Join(dir, header.Name), in); err != nil {
				return err
			}
		}
	}
}

func (e *export) put(h *tar.Header, name string, content io.Reader) error {
	if e.files, e.size = e.files+1, e.size+h.Size; e.files > rootfs.MaxFiles || e.size > maxSize {
		return refusedf("it is over the limit of %d files or %s", rootfs.MaxFiles, units.FormatSize(maxSize))
	}
	err := e.out.WriteHeader(&tar.Header{Typeflag: h.Typeflag, Name: name, Linkname: h.Linkname, Mode: h.Mode, Size: h.Size, ModTime: h.ModTime})
	if err == nil && h.Size > 0 {
		_, err = io.Copy(e.out, content)
	}
	return err
}

// addGitDir makes r look as if the commit had been checked out of it, and adds it.
func (e *export) addGitDir(ctx context.Context, r *repository, hash, dir string) error {
	for _, args := range [][]string{
		{"update-ref", "--no-deref", "HEAD", hash}, {"read-tree", hash},
		{"remote", "add", "origin", address(r.relay.remote)}, {"config", "core.bare", "false"},
	} {
		if _, err := r.git(ctx, args...); err != nil {
			return err
		}
	}
	return fs.WalkDir(os.DirFS(r.dir), ".", func(name string, _ fs.DirEntry, err error) error {
		file, openErr := os.Open(filepath.Join(r.dir, name))
		if err = cmp.Or(err, openErr); err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		header := &tar.Header{Typeflag: tar.TypeReg, Mode: 0o644, Size: info.Size(), ModTime: info.ModTime()}
		if info.IsDir() {
			header.Typeflag, header.Mode, header.Size = tar.TypeDir, 0o755, 0
		}
		return e.put(header, path.Join(dir, name), file)
	})
}

func (e *export) addSubmodules(ctx context.Context, r *repository, hash, dir string) error {
	if found, err := r.git(ctx, "ls-tree", hash, ".gitmodules"); err != nil || found == "" {
		return err
	}
	listing, err := r.git(ctx, "config", "--no-includes", "--null", "--list", "--blob", hash+":.gitmodules")
	if err != nil {
		return err
	}
	settings := map[string]string{}
	for setting := range strings.SplitSeq(listing, "\x00") {
		key, value, _ := strings.Cut(setting, "\n")
		settings[key] = value
	}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		name, isPath := strings.CutSuffix(key, ".path")
		at := path.Clean(settings[key])
		if !isPath || !filepath.IsLocal(at) || settings[name+".update"] == "none" {
			continue
		}
		entry, err := r.git(ctx, "ls-tree", hash, "--", at)
		if err != nil {
			return err
		}
		link, isLink := strings.CutPrefix(entry, "160000 commit ")
		if !isLink {
			continue
		}
		remote, err := resolveURL(r.relay.remote, settings[name+".url"])
		if err == nil {
			err = e.add(ctx, remote, Commit{hash: link[:len(hash)]}, path.Join(dir, at))
		}
		if err != nil {
			return fmt.Errorf("its submodule %.200q: %w", at, err)
		}
	}
	return nil
}

// resolveURL reads a submodule's address, which may start from its parent's.
func resolveURL(parent *gitutil.GitURL, text string) (*gitutil.GitURL, error) {
	if strings.HasPrefix(text, "./") || strings.HasPrefix(text, "../") {
		remote := *parent
		remote.Path = path.Join(parent.Path, text)
		return &remote, nil
	}
	remote, err := gitutil.ParseURL(text)
	if err != nil {
		return nil, refusedf("%.200q is not an HTTP, SSH or git:// address: add ?submodules=false to the repository's", text)
	}
	return remote, nil
}

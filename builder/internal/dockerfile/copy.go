package dockerfile

import (
	"context"
	"fmt"
	"io"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/gitsource"
	"github.com/sbxkit/sbxkit/rootfs"
)

// copyAction is COPY or ADD.
type copyAction struct {
	dest         string // absolute; a final slash asks for a directory
	chown, chmod string
	// link makes the layer as if nothing lay below it.
	link bool
}

func (p *planner) planCopy(s *stage, c *instructions.CopyCommand) error {
	template := origin{selector: files.Selector{Exclude: c.ExcludePatterns, Parents: c.Parents}}
	if c.From != "" {
		name, err := p.expander(s)(c.From)
		if err != nil || name == "" || strings.Contains(name, unknown) {
			return invalidf("--from=%s names no stage or image: write the name out, or set it with ARG in this stage", c.From)
		}
		template.kind = fromStage
		if template.stage, err = p.source(s, name, p.at(c.Location())); err != nil {
			return err
		}
	}
	var origins []*origin
	for _, source := range c.SourcePaths {
		if isURL(source) || gitsource.Names(source) {
			return invalidf("COPY cannot fetch a URL: use ADD")
		}
		o := template
		o.selector.Pattern = source
		origins = append(origins, &o)
	}
	return p.addCopy(s, c, c.SourcesAndDest, copyAction{chown: c.Chown, chmod: c.Chmod, link: c.Link}, origins)
}

func (p *planner) planAdd(s *stage, c *instructions.AddCommand) error {
	if c.Checksum != "" && len(c.SourcePaths) != 1 {
		return invalidf("--checksum needs exactly one source: give each its own ADD")
	}
	var origins []*origin
	for _, source := range c.SourcePaths {
		o, err := addOrigin(c, source)
		if err == nil {
			origins = append(origins, o)
		} else if err = p.unlessUnknown(p.at(c.Location()), err); err != nil {
			return invalid(err)
		}
	}
	return p.addCopy(s, c, c.SourcesAndDest, copyAction{chown: c.Chown, chmod: c.Chmod, link: c.Link}, origins)
}

func addOrigin(c *instructions.AddCommand, source string) (_ *origin, err error) {
	o := &origin{selector: files.Selector{Pattern: source, Exclude: c.ExcludePatterns}, checksum: c.Checksum}
	switch {
	case gitsource.Names(source):
		if o.git, err = gitsource.Parse(source, c.Checksum, c.KeepGitDir); err != nil {
			return nil, err
		}
		o.kind, o.selector.Pattern, o.selector.Literal = fromGit, "/"+o.git.Subdir, true
	case isURL(source):
		if address, err := url.Parse(source); err != nil || address.Host == "" {
			return nil, fmt.Errorf("%s is not a URL: write it like https://HOST/FILE", source)
		}
		if sum := digest.Digest(c.Checksum); sum != "" && (sum.Validate() != nil || sum.Algorithm() != digest.SHA256) {
			return nil, fmt.Errorf("--checksum=%s is not sha256: and 64 lower-case hex digits", c.Checksum)
		}
		o.kind, o.unpack = fromURL, c.Unpack != nil && *c.Unpack
	case c.Checksum != "":
		return nil, fmt.Errorf("--checksum is for a URL or a Git repository, and %s is neither: remove the flag", source)
	default:
		o.unpack = c.Unpack == nil || *c.Unpack
	}
	return o, nil
}

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

func (p *planner) addCopy(s *stage, c instructions.Command, args instructions.SourcesAndDest, a copyAction, origins []*origin) error {
	at := p.at(c.Location())
	if err := checkArguments(append([]string{args.DestPath}, args.SourcePaths...)...); err != nil {
		return invalid(err)
	}
	if a.chmod != "" {
		if _, err := files.ParseChmod(a.chmod); p.unlessUnknown(at, err) != nil {
			return invalid(err)
		}
	}
	if _, err := files.LookupOwner(files.Memory{}, a.chown); err != nil && a.link {
		return invalidf("--link cannot look up --chown=%s in the image: use numbers", a.chown)
	}
	// As in Docker, since the mode would otherwise go to directories that exist.
	a.link = a.link && a.chmod == ""
	a.dest = s.absolute(args.DestPath)
	if strings.HasSuffix(args.DestPath, "/") || path.Base(args.DestPath) == "." {
		a.dest += "/"
	}
	for _, heredoc := range args.SourceContents {
		name := "/" + path.Base(heredoc.Path)
		origins = append(origins, &origin{kind: fromHeredoc, selector: files.Selector{Pattern: name, Literal: true}, heredoc: heredoc.Data})
	}
	var sources []string
	for _, o := range origins {
		if o.selector.Pattern == "" {
			p.warn(at, "a source is empty, so it stands for all files: is a variable not set?")
		}
		if o.kind != fromURL {
			if err := o.selector.Check(); err != nil {
				return invalid(err)
			}
		}
		sources = append(sources, o.describe())
	}
	read := inputs{}
	read.add("the list of sources", sources...)
	read.add("the destination", a.dest)
	read.add("a flag", a.chown, fmt.Sprint(a.link))
	read.add("the mode", a.chmod)
	p.addCommand(s, c, a, read, origins)
	return nil
}

func (a copyAction) write(ctx context.Context, b *Build, s *step, layer io.Writer) error {
	below := s.parent
	if a.link {
		below = &state{}
	}
	var sources []files.Source
	for _, o := range s.origins {
		if len(o.sources) == 0 {
			b.logf("warning: %s: %s matches no file", s.at, o.selector.Pattern)
		}
		sources = append(sources, o.sources...)
	}
	return b.edit(ctx, below, a.chown, layer, func(w *files.Writer) error {
		w.Warn = func(text string) { b.logf("warning: %s: %s", s.at, text) }
		if a.chmod != "" {
			if err := w.SetChmod(a.chmod); err != nil {
				return err
			}
		}
		return w.Copy(ctx, sources, a.dest)
	})
}

// workdirAction makes the working directory, for the user, if it is missing.
type workdirAction struct {
	dir, user string
	epoch     time.Time
}

func (p *planner) planWorkdir(s *stage, c *instructions.WorkdirCommand) error {
	if c.Path == "" {
		p.warn(p.at(c.Location()), "the directory is empty, so it stays as it is: is a variable not set?")
	}
	if s.config.WorkingDir = s.absolute(c.Path); len(s.config.WorkingDir) > rootfs.MaxPath {
		return invalidf("the directory's path is over the limit of %d bytes", rootfs.MaxPath)
	}
	if err := checkArguments(c.Path); err != nil {
		return invalid(err)
	}
	if s.config.WorkingDir != "/" {
		read := inputs{}
		read.add("the directory", s.config.WorkingDir)
		read.add("the user", s.config.User)
		if !p.epoch.IsZero() {
			read.add(argEpoch, fmt.Sprint(p.epoch.Unix()))
		}
		p.addCommand(s, c, workdirAction{s.config.WorkingDir, s.config.User, p.epoch}, read, nil)
	}
	return nil
}

func (a workdirAction) write(ctx context.Context, b *Build, s *step, layer io.Writer) error {
	return b.edit(ctx, s.parent, a.user, layer, func(w *files.Writer) error {
		w.DirTime = a.epoch
		_, err := w.MkdirAll(a.dir)
		return err
	})
}

// edit writes the layer that change makes on top of below.
func (b *Build) edit(ctx context.Context, below *state, chown string, layer io.Writer, change func(*files.Writer) error) error {
	tree, err := b.outline(ctx, below)
	if err != nil {
		return err
	}
	defer tree.Close()
	w := files.NewWriter(layer, tree)
	if chown != "" {
		owner, err := files.LookupOwner(tree, chown)
		if err != nil {
			return invalid(err)
		}
		w.Owner = &owner
	}
	if err := change(w); err != nil {
		return blame(err)
	}
	return w.Close()
}

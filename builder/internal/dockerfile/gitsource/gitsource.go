// Package gitsource turns a commit of a remote Git repository into a tar.
//
// The host's git does the work, in a bare repository: nothing that a remote sends
// is checked out or run. It talks only to a relay on loopback, which makes the
// real connections under the build's network policy, and holds the credentials.
package gitsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/dfgitutil"
	"github.com/moby/buildkit/util/gitutil"
	"golang.org/x/crypto/ssh/agent"
)

// ErrRefused is wrapped by failures that only another address, name or credential would cure.
var ErrRefused = errors.New("the repository did not give what was asked for")

var (
	wholeHash  = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
	hashPrefix = regexp.MustCompile(`^[0-9a-f]{0,64}$`)
	refName    = regexp.MustCompile(`^([^\x00-\x20~^:?*\[\\+-][^\x00-\x20~^:?*\[\\]*)?$`)
)

// Source is what one argument of ADD asks for.
type Source struct {
	// Subdir is the part of the repository that is wanted.
	Subdir string

	remote              *gitutil.GitURL
	ref, checksum       string
	keepGit, submodules bool
}

// Names reports whether ADD takes text for a Git repository.
func Names(text string) bool {
	ref, isGit, _ := dfgitutil.ParseGitRef(text)
	return isGit && (ref == nil || !ref.IndistinguishableFromLocal)
}

// Parse reads an address for which Names is true, with the flags of its ADD.
func Parse(text, checksum string, keepGit *bool) (*Source, error) {
	ref, _, err := dfgitutil.ParseGitRef(text)
	if err != nil {
		return nil, fmt.Errorf("%w: write it like https://HOST/REPO.git#REF:DIR", err)
	}
	s := &Source{
		Subdir: ref.SubDir, ref: ref.Ref, checksum: strings.ToLower(cmp.Or(checksum, ref.Checksum)),
		keepGit: *cmp.Or(keepGit, ref.KeepGitDir, new(false)), submodules: *cmp.Or(ref.Submodules, new(true)),
	}
	switch {
	case ref.Checksum != "" && !strings.EqualFold(ref.Checksum, s.checksum), ref.KeepGitDir != nil && *ref.KeepGitDir != s.keepGit:
		return nil, errors.New("a flag contradicts the address: keep one of the two")
	case !hashPrefix.MatchString(s.checksum):
		return nil, fmt.Errorf("the checksum %s is not a commit's hash: write that, or its first digits", s.checksum)
	case !refName.MatchString(s.ref):
		return nil, fmt.Errorf("%q cannot name a branch, a tag or a commit: write the name alone after #", s.ref)
	case ref.FetchByCommit && !wholeHash.MatchString(s.checksum):
		return nil, errors.New("fetch-by-commit needs a checksum: write the commit's whole hash")
	case ref.FetchByCommit:
		s.ref = s.checksum
	}
	if s.remote, err = gitutil.ParseURL(ref.Remote); err == nil && s.remote.Host == "" {
		err = fmt.Errorf("%s has no host: write it like https://HOST/REPO.git", ref.Remote)
	}
	return s, err
}

// String is the repository's address, without a password.
func (s *Source) String() string { return address(s.remote) }

// Commit is what a Source names at one time.
type Commit struct {
	// ref is the whole name of its branch or tag, if it was asked for by one.
	hash, ref string
}

// Key tells apart all that Export can write.
func (s *Source) Key(c Commit) string { return fmt.Sprintln(s, c.hash, c.ref, s.keepGit, s.submodules) }

// Client reaches repositories.
type Client struct {
	// TempDir holds them while they are read.
	TempDir string
	HTTP    *http.Client
	Dial    func(ctx context.Context, address string) (net.Conn, error)
	// Secrets may have GIT_AUTH_TOKEN and GIT_AUTH_HEADER, each also with .HOST after it.
	Secrets map[string][]byte
	// Agent has the keys for SSH. It may be nil.
	Agent agent.Agent
	Warn  func(format string, args ...any)
}

// Resolve asks what s names now, unless that is a hash.
func (c *Client) Resolve(ctx context.Context, s *Source) (Commit, error) {
	commit, tag := Commit{hash: s.ref}, ""
	if !wholeHash.MatchString(s.ref) {
		r, err := c.open(ctx, s.remote, s)
		if err != nil {
			return commit, err
		}
		defer r.close()
		name := cmp.Or(s.ref, "HEAD")
		listing, err := r.git(ctx, "ls-remote", "--symref", "relay", name, name+"^{}")
		if err != nil {
			return commit, err
		}
		if commit, tag = choose(listing, name); commit.hash == "" {
			return commit, refusedf("it has no branch or tag %s: name one that it has, or a commit's whole hash", name)
		}
	}
	if !strings.HasPrefix(commit.hash, s.checksum) && !strings.HasPrefix(tag, s.checksum) {
		return commit, refusedf("it is at the commit %s, not the one that the checksum gives: change one of the two", commit.hash)
	}
	return commit, nil
}

// choose finds name in what ls-remote printed. It also returns the hash of an annotated tag.
func choose(listing, name string) (commit Commit, tag string) {
	hashes, head := map[string]string{}, ""
	for line := range strings.Lines(listing) {
		value, ref, _ := strings.Cut(strings.TrimSpace(line), "\t")
		if branch, ok := strings.CutPrefix(value, "ref: refs/heads/"); ok && ref == "HEAD" && refName.MatchString(branch) {
			head = "refs/heads/" + branch
		} else if wholeHash.MatchString(value) {
			hashes[ref] = value
		}
	}
	for _, ref := range []string{name, "refs/" + name, "refs/heads/" + name, "refs/tags/" + name} {
		if hash := hashes[ref]; hash != "" && ref == "HEAD" {
			return Commit{hash, head}, ""
		} else if hash != "" {
			return Commit{cmp.Or(hashes[ref+"^{}"], hash), ref}, hash
		}
	}
	return Commit{}, ""
}

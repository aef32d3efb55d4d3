package registry

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Limits on references. The last two are the distribution specification's.
const (
	maxRefLength  = 4096
	maxNameLength = 255
	maxTagLength  = 128
)

const (
	lower  = "abcdefghijklmnopqrstuvwxyz"
	upper  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	digits = "0123456789"
)

// The schemes of references. Local templates and registries have none.
const (
	schemeFile = "file://"
	schemeS3   = "s3://"
	schemeHTTP = "http://"
)

// ErrBadRef means that a reference is malformed, or could mean several builds.
var ErrBadRef = errors.New("bad reference")

// Ref names a template in a store. When it has a Digest, that decides.
type Ref struct {
	Tag    string
	Digest digest.Digest

	scheme string
	host   string // a registry or a bucket
	path   string // ends in the template's name
}

// ParseRef parses one of these, in which @sha256:... may stand in place of the
// tag, and a missing tag is "latest":
//
//	NAME:TAG                      in the local store
//	file:///DIR/NAME:TAG          in a directory
//	s3://BUCKET/PREFIX/NAME:TAG   in S3
//	HOST/REPO:TAG                 in an OCI registry
//	http://HOST/REPO:TAG          in one that has no TLS (on loopback, http:// is implied)
func ParseRef(s string) (Ref, error) {
	if len(s) > maxRefLength {
		return Ref{}, errkind.Mark(fmt.Errorf("a reference may have at most %d characters", maxRefLength), ErrBadRef)
	}
	r, err := parseRef(strings.TrimSpace(s))
	if err != nil {
		return Ref{}, errkind.Mark(fmt.Errorf("reference %q: %w", s, err), ErrBadRef)
	}
	return r, nil
}

func parseRef(s string) (r Ref, err error) {
	if strings.ContainsFunc(s, func(c rune) bool { return c < ' ' || c == 0x7f }) {
		return r, errors.New("it holds a control character")
	}
	location, last := path.Split(s)
	last, d, hasDigest := strings.Cut(last, "@")
	name, tag, hasTag := strings.Cut(last, ":")
	r.Tag, r.Digest = tag, digest.Digest(strings.ToLower(d))
	switch {
	case hasTag:
		err = CheckTag(tag)
	case !hasDigest:
		r.Tag = "latest"
	}
	if err == nil && hasDigest {
		err = backend.CheckDigest(r.Digest)
	}
	if err == nil {
		err = checkName(name)
	}
	if err == nil {
		err = r.setLocation(location + name)
	}
	return r, err
}

func (r *Ref) setLocation(s string) error {
	scheme, rest, ok := strings.Cut(s, "://")
	switch scheme = strings.ToLower(scheme) + "://"; {
	case !ok && !strings.Contains(s, "/"):
		r.path = s
		return nil
	case !ok && (s[0] == '/' || s[0] == '.' || s[0] == '~'):
		return errors.New("write a directory as file:///DIR/NAME:TAG")
	case !ok:
		return r.setRegistry(s)
	case scheme == schemeFile:
		return r.setDirectory(rest)
	case scheme == schemeS3:
		return r.setBucket(rest)
	case scheme == schemeHTTP:
		r.scheme = schemeHTTP
		return r.setRegistry(rest)
	case scheme == "https://" || scheme == "docker://" || scheme == "oci://":
		return r.setRegistry(rest)
	}
	return fmt.Errorf("unknown scheme %s: use file://, s3:// or HOST/REPO:TAG", scheme)
}

func (r *Ref) setDirectory(dir string) (err error) {
	if !path.IsAbs(dir) && !strings.HasPrefix(dir, "./") && !strings.HasPrefix(dir, "../") {
		return errors.New("write file:///DIR/NAME:TAG, with three slashes, or file://./DIR/NAME:TAG")
	}
	r.scheme = schemeFile
	r.path, err = filepath.Abs(dir)
	return err
}

func (r *Ref) setBucket(s string) error {
	bucket, key, ok := strings.Cut(s, "/")
	if !ok || bucket == "" || !only(bucket, lower+digits+".-_") || strings.Trim(bucket, ".") == "" {
		return errors.New("write s3://BUCKET/PREFIX/NAME:TAG, with the bucket in lower case")
	}
	if path.Clean("/"+key) != "/"+key {
		return errors.New(`the prefix has an empty, "." or ".." part`)
	}
	r.scheme, r.host, r.path = schemeS3, bucket, key
	return nil
}

func (r *Ref) setRegistry(s string) error {
	host, repo, ok := strings.Cut(s, "/")
	host = strings.ToLower(host)
	if !ok || !strings.ContainsAny(host, ".:") && host != "localhost" {
		return errors.New("it names no registry: write HOST/REPO:TAG, or NAME:TAG for a local template")
	}
	if !validHost(host) {
		return fmt.Errorf("%q is not a host or HOST:PORT", host)
	}
	if len(repo) > maxNameLength {
		return fmt.Errorf("a repository's name may have at most %d characters", maxNameLength)
	}
	for part := range strings.SplitSeq(repo, "/") {
		if err := checkName(part); err != nil {
			return err
		}
	}
	r.host, r.path = host, repo
	return nil
}

func validHost(host string) bool {
	if i := strings.LastIndexByte(host, ':'); i > strings.LastIndexByte(host, ']') {
		if port, err := strconv.ParseUint(host[i+1:], 10, 16); err != nil || port == 0 {
			return false
		}
		host = host[:i]
	}
	if len(host) > 2 && host[0] == '[' && host[len(host)-1] == ']' {
		addr, err := netip.ParseAddr(host[1 : len(host)-1])
		return err == nil && addr.Is6() && addr.Zone() == ""
	}
	return host != "" && host[0] != '.' && only(host, lower+digits+".-_")
}

// checkName holds every store to a registry's rule, so that a template can be
// copied anywhere under its name.
func checkName(name string) error {
	valid := name != "" && len(name) <= maxNameLength && strings.Trim(name, "._-") == name
	for separator := range strings.FieldsFuncSeq(name, func(c rune) bool { return strings.ContainsRune(lower+digits, c) }) {
		valid = valid && (separator == "." || separator == "_" || separator == "__" || only(separator, "-"))
	}
	switch {
	case valid:
		return nil
	case name == "":
		return errors.New("a name is missing")
	case name != strings.ToLower(name):
		return fmt.Errorf("name %q must be in lower case", name)
	}
	return fmt.Errorf("name %q must be up to %d letters and digits, joined by . _ or -", name, maxNameLength)
}

// CheckTag says why tag cannot be one.
func CheckTag(tag string) error {
	if tag == "" || len(tag) > maxTagLength || tag[0] == '.' || tag[0] == '-' || !only(tag, lower+upper+digits+"._-") {
		return fmt.Errorf("tag %q must be 1 to %d letters, digits and . _ -, and not start with . or -", tag, maxTagLength)
	}
	return nil
}

func only(s, characters string) bool { return strings.Trim(s, characters) == "" }

// Name is the template's name: the last part of the repository.
func (r Ref) Name() string { return r.path[strings.LastIndexByte(r.path, '/')+1:] }

// IsLocal reports whether r is in the local store.
func (r Ref) IsLocal() bool { return r.scheme == "" && r.host == "" }

func (r Ref) isRegistry() bool { return r.host != "" && r.scheme != schemeS3 }

func (r Ref) isDockerHub() bool {
	return r.isRegistry() && (r.host == "docker.io" || r.host == "index.docker.io" || r.host == "registry-1.docker.io")
}

// canonical gives Docker Hub one name.
func (r Ref) canonical() Ref {
	if r.isDockerHub() {
		r.host = "docker.io"
	}
	return r
}

// Repository is the reference without its tag or digest.
func (r Ref) Repository() string {
	if r.host == "" {
		return r.scheme + r.path
	}
	return r.scheme + r.host + "/" + r.path
}

// TagOrDigest is the digest if r has one, else the tag.
func (r Ref) TagOrDigest() string { return cmp.Or(string(r.Digest), r.Tag) }

// WithTag returns the reference to tag in the same repository.
func (r Ref) WithTag(tag string) Ref {
	r.Tag, r.Digest = tag, ""
	return r
}

// WithDigest returns the reference to d in the same repository.
func (r Ref) WithDigest(d digest.Digest) Ref {
	r.Tag, r.Digest = "", d
	return r
}

// at is WithTag or WithDigest, whichever fits.
func (r Ref) at(tagOrDigest string) Ref {
	if d, ok := backend.AsDigest(tagOrDigest); ok {
		return r.WithDigest(d)
	}
	return r.WithTag(tagOrDigest)
}

// String is the form that ParseRef reads.
func (r Ref) String() string {
	s := r.Repository()
	if r.Tag != "" {
		s += ":" + r.Tag
	}
	if r.Digest != "" {
		s += "@" + string(r.Digest)
	}
	return s
}

// MarshalText implements encoding.TextMarshaler.
func (r Ref) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler. No text is the zero Ref.
func (r *Ref) UnmarshalText(text []byte) (err error) {
	if *r = (Ref{}); len(text) > 0 {
		*r, err = ParseRef(string(text))
	}
	return err
}

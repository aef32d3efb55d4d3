package cache

import (
	"log/slog"
	"net/url"
	"os"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// refRecord is what a reference named when its store was last asked.
type refRecord struct {
	Ref    string        `json:"ref"`
	Digest digest.Digest `json:"digest"`
}

// fileNameFor turns any text into a file's name.
func fileNameFor(text string) string { return digest.FromString(text).Encoded() + ".json" }

// recall returns the digest that ref named, or "".
func (c *Cache) recall(ref registry.Ref) digest.Digest {
	var record refRecord
	if readJSON(c.path(refsDir, fileNameFor(ref.String())), &record) && strings.HasPrefix(string(record.Digest), "sha256:") {
		return record.Digest
	}
	return ref.Digest
}

// Has reports whether the cache has an entry, whole or not, for the template d.
func (c *Cache) Has(d digest.Digest) bool {
	if d.Validate() != nil {
		return false
	}
	_, err := os.Stat(c.path(entriesDir, d.Encoded()))
	return err == nil
}

// Remember makes ref name the template d, which gc then keeps.
func (c *Cache) Remember(ref registry.Ref, d digest.Digest) error {
	err := c.remember(ref, d)
	// These are found without the record, so a full disk need not stop them.
	if ref.IsLocal() || ref.Digest != "" {
		return nil
	}
	return c.explainFullDisk(err)
}

func (c *Cache) remember(ref registry.Ref, d digest.Digest) error {
	path, record := c.path(refsDir, fileNameFor(ref.String())), refRecord{ref.String(), d}
	if old := (refRecord{}); readJSON(path, &old) && old == record {
		return nil
	}
	return atomicfile.WriteJSON(path, record)
}

// refs lists the references to each entry.
func (c *Cache) refs() (map[digest.Digest][]string, error) {
	names, err := c.list(refsDir)
	refs := make(map[digest.Digest][]string)
	for _, name := range names {
		var record refRecord
		if !strings.HasPrefix(name, ".") && readJSON(c.path(refsDir, name), &record) {
			refs[record.Digest] = append(refs[record.Digest], record.Ref)
		}
	}
	return refs, err
}

// Want replaces the list of templates that are never evicted.
func (c *Cache) Want(digests []digest.Digest, log *slog.Logger) error {
	if err := atomicfile.WriteJSON(c.path(wantedFile), digests); err != nil {
		return err
	}
	c.trim(log)
	return nil
}

func (c *Cache) wanted() (digests []digest.Digest) {
	readJSON(c.path(wantedFile), &digests)
	return digests
}

func (e *entry) signaturePath(name string) string { return e.path(signaturesDir, url.PathEscape(name)) }

// signedAs verifies the signature that was kept with the entry.
func (e *entry) signedAs(name string, keys sign.Keys) error {
	if len(keys) == 0 {
		return nil
	}
	var evidence *sign.Evidence
	if !readJSON(e.signaturePath(name), &evidence) {
		evidence = nil
	}
	return keys.Verify(evidence, name, e.manifest.Digest)
}

// trusts says whether another entry's bytes may go into the one being pulled.
func (opts *Options) trusts(e *entry) bool {
	files, _ := os.ReadDir(e.path(signaturesDir))
	for _, f := range files {
		if name, err := url.PathUnescape(f.Name()); err == nil && e.signedAs(name, opts.Keys) == nil {
			return true
		}
	}
	return len(opts.Keys) == 0
}

// Forget makes the next use of ref ask its store.
func (c *Cache) Forget(ref registry.Ref) error {
	return os.RemoveAll(c.path(refsDir, fileNameFor(ref.String())))
}

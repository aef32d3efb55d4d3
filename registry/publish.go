package registry

import (
	"context"
	"fmt"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// PublishOptions adjust Publish and Copy.
type PublishOptions struct {
	// From are the stores that hold the blobs, in order of preference.
	From []Store
	// Base, if not nil, holds the blobs that were inherited. The local store does
	// not download those from another store, but reads them there on demand.
	Base Store
	// Own makes the local store copy inherited blobs too, so that no prune
	// elsewhere can take them.
	Own bool
	// Signer, if not nil, signs the template under the destination's name.
	Signer *sign.PrivateKey
	// Replace drops the variants for other hosts that the tag holds. In the
	// local store, that is always so.
	Replace bool
	// BeforeTag is called when the template can be read from the store by its
	// digest. If it fails, no tag is written.
	BeforeTag func(ctx context.Context, d digest.Digest) error
	// Progress is told, one call at a time, how many of the bytes that the
	// destination lacked have arrived.
	Progress func(done, total int64)
}

// Result describes a push or a copy. Sizes are in bytes.
type Result struct {
	// Ref is the destination, with its tag.
	Ref Ref `json:"ref"`
	// Digest is that of the template.
	Digest digest.Digest `json:"digest"`
	// TagDigest is what the tag names now: Digest, or an index that lists it.
	TagDigest digest.Digest `json:"tagDigest,omitempty"`
	// Previous is what the tag named before, if anything.
	Previous digest.Digest `json:"previous,omitempty"`
	BuildTag string        `json:"buildTag"`

	// Size is that of all the template's blobs. What is not counted below was
	// there already.
	Size          int64 `json:"size"`
	Uploaded      int64 `json:"uploaded"`
	UploadedBlobs int   `json:"uploadedBlobs"`
	// Linked blobs were mounted, copied on the server or hard-linked.
	Linked int64 `json:"linked"`
	// Borrowed blobs stay in another store, where the local one reads them.
	Borrowed int64 `json:"borrowed"`
}

// Publish stores a template and points tag at it, beside any variants for other
// hosts. The tag is written last, after all else has been read back, so it
// names a whole template wherever Publish stops. With no tag, the template gets
// only the tag of its build. The local store keeps only its last few builds.
func Publish(ctx context.Context, dst Store, tag string, manifest []byte, opts PublishOptions) (*Result, error) {
	if _, err := newVariant(manifest); err != nil {
		return nil, err
	}
	m, err := backend.NewManifest(manifest)
	if err != nil {
		return nil, err
	}
	p := newPush(dst, tag, opts)
	if p.borrow = dst.Ref().IsLocal() && !opts.Own; opts.Base != nil {
		p.lender = opts.Base.repository()
	}
	g, err := p.dst.graphOf(ctx, m)
	if err != nil {
		return nil, err
	}
	return p.run(ctx, g, nil)
}

// Copy is Publish for a template, or an index of variants, that is in a store.
// It takes the signatures along, and always copies every blob that dst lacks.
func Copy(ctx context.Context, dst Store, tag string, src Store, tagOrDigest string, opts PublishOptions) (*Result, error) {
	source := src.repository()
	// No mirror says what a tag names: the answer may be signed.
	g, err := source.origin().template(ctx, tagOrDigest)
	if err != nil {
		return nil, err
	}
	if want := dst.Ref().Digest; tag == "" && want != "" && want != g.root().Digest {
		return nil, fmt.Errorf("%s has digest %s, so it cannot become %s", source.ref.at(tagOrDigest), g.root().Digest, dst.Ref())
	}
	attached, err := source.attachments(ctx, g)
	if err != nil {
		return nil, err
	}
	if len(attached) > 0 && opts.Signer == nil && src.Ref().Name() != dst.Ref().Name() {
		dst.repository().log.Warn(fmt.Sprintf("a signature for the name %s does not hold for %s: sign the copy", src.Ref().Name(), dst.Ref().Name()))
	}
	opts.From = append([]Store{src}, opts.From...)
	return newPush(dst, tag, opts).run(ctx, g, attached)
}

// push is one Publish or Copy.
type push struct {
	PublishOptions
	*writer
	tag string
	// joined is what the tag was last meant to name.
	joined backend.Manifest
}

func newPush(dst Store, tag string, opts PublishOptions) *push {
	p := &push{PublishOptions: opts, writer: newWriter(dst), tag: tag}
	for _, source := range append(slices.Clone(opts.From), opts.Base) {
		if source != nil {
			p.from = append(p.from, source.repository())
		}
	}
	return p
}

func (p *push) run(ctx context.Context, g *graph, attached []attachment) (*Result, error) {
	if p.tag != "" {
		if err := checkMovable(p.tag); err != nil {
			return nil, err
		}
	}
	m := g.root()
	result := &Result{Ref: p.dst.ref.WithTag(p.tag), Digest: m.Digest, Size: g.size()}
	if p.tag == "" {
		result.Ref.Digest = m.Digest
	}
	p.mend = func() (err error) {
		if err := p.put(ctx, g, result, p.Progress); err != nil {
			return err
		}
		if err = p.attachAll(ctx, g, attached); err == nil && result.BuildTag != "" {
			_, err = p.tagBuilds(ctx, g.manifests)
		}
		return err
	}
	err := p.leased(ctx, func() error {
		err := p.mend()
		if p.broken = isLost(err) && p.dst.oci() != nil; p.broken { // perhaps to a prune
			err = p.secure(ctx)
		}
		if err == nil && p.BeforeTag != nil {
			err = p.BeforeTag(ctx, m.Digest)
		}
		if err != nil {
			return err
		}
		return p.commit(ctx, g, result)
	})
	if err != nil {
		return nil, err
	}
	p.dst.trimLocal(ctx)
	return result, nil
}

// attachAll writes the signatures that came with g, and our own.
func (p *push) attachAll(ctx context.Context, g *graph, attached []attachment) error {
	for _, a := range attached {
		if err := p.attach(ctx, a); err != nil {
			return err
		}
	}
	if p.Signer == nil {
		return nil
	}
	return p.signAll(ctx, g, p.Signer)
}

// commit takes a last look at the template, and writes its tags.
func (p *push) commit(ctx context.Context, g *graph, result *Result) (err error) {
	if err := p.secure(ctx); err != nil {
		return err
	}
	if p.BeforeTag != nil || !p.lease.holdsFor(0) { // put has only just looked, otherwise
		if err := p.lastLook(ctx, g); err != nil {
			return err
		}
	}
	if result.BuildTag, err = p.tagBuilds(ctx, g.manifests); err != nil || p.tag == "" {
		return err
	}
	return p.guarded(ctx, p.tag, g, func(again bool) (err error) {
		var previous digest.Digest
		if p.Replace || p.dst.ref.IsLocal() {
			result.TagDigest = result.Digest
			previous, err = p.move(ctx, p.tag, g.root(), backend.Expect{})
		} else {
			previous, result.TagDigest, err = p.join(ctx, g, again)
		}
		if !again {
			result.Previous = previous
		}
		return err
	})
}

// join adds g to the variants under the tag. Losing the race to another build for
// the same hosts is no failure: that is as if it had been pushed a moment later.
func (p *push) join(ctx context.Context, g *graph, again bool) (previous, now digest.Digest, err error) {
	superseded := func(later backend.Manifest) bool {
		ours := g.members()
		theirs, err := p.dst.members(ctx, later) // a push lists its own first
		return err == nil && len(theirs) >= len(ours) &&
			slices.EqualFunc(ours, theirs[:len(ours)], func(a, b backend.Manifest) bool { return labelOf(a) == labelOf(b) })
	}
	return p.update(ctx, p.tag, superseded, func(current backend.Manifest) (_ backend.Manifest, err error) {
		if again && current.Digest == "" { // a prune took the tag along, with the other variants
			current = p.joined
		}
		if err := p.secure(ctx); err != nil {
			return current, err
		}
		joined, err := p.mergedIndex(ctx, current, g.root())
		if err == nil {
			p.joined = joined
		}
		return joined, err
	})
}

// mergedIndex stores what the tag should name once added has joined current.
func (p *push) mergedIndex(ctx context.Context, current, added backend.Manifest) (backend.Manifest, error) {
	index, err := p.dst.merge(ctx, current, added)
	if err != nil || index.Digest == added.Digest {
		return index, err
	}
	if index.Digest != current.Digest {
		if err := p.put(ctx, graphOfOne(index), new(Result), nil); err != nil {
			return index, err
		}
		if _, err := p.tagBuilds(ctx, []backend.Manifest{index}); err != nil {
			return index, err
		}
	}
	if p.Signer != nil {
		err = p.signIndex(ctx, index, p.Signer)
	}
	return index, err
}

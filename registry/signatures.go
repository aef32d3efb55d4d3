package registry

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// How cosign stores signatures.
const (
	mediaTypePayload    = "application/vnd.dev.cosign.simplesigning.v1+json"
	mediaTypeBundle     = "application/vnd.dev.sigstore.bundle"
	annotationSignature = "dev.cosignproject.cosign/signature"
)

// maxSignatures bounds those of one manifest, in each of the two forms.
const maxSignatures = 100

// Sign signs what a tag or digest names, and each of its variants, under the
// store's name. It returns the digest that it signed.
func Sign(ctx context.Context, store Store, tagOrDigest string, key *sign.PrivateKey) (digest.Digest, error) {
	w := newWriter(store)
	g, err := w.dst.template(ctx, tagOrDigest)
	if err != nil {
		return "", err
	}
	return g.root().Digest, w.leased(ctx, func() error {
		if err := w.lease.protect(ctx, g.digests.list()...); err != nil {
			return err
		}
		return w.signAll(ctx, g, key)
	})
}

// Verify returns proof that one of keys signed v, or the index that lists it,
// under the store's name. If none did, the error is sign.ErrUntrusted. It takes
// one request for a template that sbxkit signed.
func Verify(ctx context.Context, store Store, v Variant, keys sign.Keys) (*sign.Evidence, error) {
	r := store.repository()
	evidence, err := r.verify(ctx, v, keys)
	if errors.Is(err, sign.ErrUntrusted) && len(r.mirrors) > 0 {
		return r.origin().verify(ctx, v, keys)
	}
	return evidence, err
}

func (r *repository) verify(ctx context.Context, v Variant, keys sign.Keys) (*sign.Evidence, error) {
	tags := []string{signatureTag(v.Digest), referrersTag(v.Digest)}
	if v.index.Digest != "" {
		tags = append(tags, signatureTag(v.index.Digest), referrersTag(v.index.Digest))
	}
	var (
		evidence = sign.NewEvidence()
		verdict  error
	)
	for i, tag := range tags {
		found, err := r.signatures(ctx, tag)
		if err != nil {
			return nil, err
		}
		evidence.Signatures = append(evidence.Signatures, found...)
		if i > 0 {
			evidence.Manifest, evidence.Index = v.Manifest, v.index.Data
		}
		if verdict = keys.Verify(evidence, r.ref.Name(), v.Digest); verdict == nil {
			return evidence, nil
		}
	}
	return nil, fmt.Errorf("%s: %w", r.ref.WithDigest(v.Digest), verdict)
}

// signatures returns those under a signatureTag or a referrersTag. It passes
// over entries that are damaged, which anyone who can write could add.
func (r *repository) signatures(ctx context.Context, tag string) ([]sign.Signature, error) {
	m, err := r.attached(ctx, tag)
	if err != nil || m.Digest == "" {
		return nil, err
	}
	layers, err := r.signatureLayers(ctx, m)
	if err != nil {
		return nil, err
	}
	var found []sign.Signature
	for _, layer := range layers[max(0, len(layers)-maxSignatures):] {
		switch signature, err := r.signature(ctx, layer); {
		case err == nil:
			found = append(found, signature)
		case !errors.Is(err, ErrNotFound) && !errors.Is(err, snapshotfmt.ErrCorrupt) && !errors.Is(err, sign.ErrUntrusted):
			return nil, err
		}
	}
	return found, nil
}

// signatureLayers returns the signatures in m or its members, among whatever
// else is attached there.
func (r *repository) signatureLayers(ctx context.Context, m backend.Manifest) ([]ocispec.Descriptor, error) {
	l, err := linksOf(m)
	if err != nil {
		return nil, err
	}
	members := slices.DeleteFunc(l.Manifests, func(desc ocispec.Descriptor) bool { return !maySign(desc) })
	var read manifestBytes
	for _, desc := range members[max(0, len(members)-maxGraphManifests):] {
		member, err := r.member(ctx, desc)
		if errors.Is(err, ErrNotFound) {
			continue
		}
		if err := cmp.Or(err, read.add(member)); err != nil {
			return nil, err
		}
		more, _ := linksOf(member)
		l.Layers = append(l.Layers, more.Layers...)
	}
	return slices.DeleteFunc(l.Layers, func(layer ocispec.Descriptor) bool {
		return !strings.HasPrefix(layer.MediaType, mediaTypeBundle) && layer.MediaType != mediaTypePayload || layer.Size > sign.MaxSize
	}), nil
}

// maySign is false for a referrer that says it is something else, such as an SBOM.
// Some clients and registries give the type of its config, which says nothing.
func maySign(referrer ocispec.Descriptor) bool {
	kind := referrer.ArtifactType
	return kind == "" || strings.HasPrefix(kind, "application/vnd.oci.") || strings.HasPrefix(kind, "application/vnd.dev.")
}

func (r *repository) signature(ctx context.Context, layer ocispec.Descriptor) (sign.Signature, error) {
	isBundle := strings.HasPrefix(layer.MediaType, mediaTypeBundle)
	data, err := r.readBytes(ctx, layer)
	switch {
	case err != nil:
		return sign.Signature{}, err
	case isBundle:
		return sign.ParseBundle(data)
	}
	value, _ := base64.StdEncoding.DecodeString(layer.Annotations[annotationSignature]) // if bad, it fails to verify
	return sign.Signature{Payload: data, Value: value}, nil
}

func (w *writer) signAll(ctx context.Context, g *graph, key *sign.PrivateKey) error {
	for _, m := range g.manifests {
		if err := w.sign(ctx, m.Digest, key); err != nil {
			return err
		}
	}
	return nil
}

// signIndex signs an index that a push has merged, so that cosign can verify
// the tag. A signed index vouches for all its members, and anyone who can write
// to the store may have planted one, so key must have signed each already.
func (w *writer) signIndex(ctx context.Context, index backend.Manifest, key *sign.PrivateKey) error {
	members, err := w.dst.members(ctx, index)
	if err != nil {
		return err
	}
	for _, m := range members {
		if signed, err := w.signed(ctx, m.Digest, key); err != nil || !signed {
			return err
		}
	}
	return w.sign(ctx, index.Digest, key)
}

func (w *writer) signed(ctx context.Context, subject digest.Digest, key *sign.PrivateKey) (_ bool, err error) {
	evidence := sign.NewEvidence()
	evidence.Signatures, err = w.dst.signatures(ctx, signatureTag(subject))
	return sign.Keys{key.Public()}.Verify(evidence, w.dst.ref.Name(), subject) == nil, err
}

func (w *writer) sign(ctx context.Context, subject digest.Digest, key *sign.PrivateKey) error {
	w.needs[signatureTag(subject)] = true
	if signed, err := w.signed(ctx, subject, key); err != nil || signed {
		return err
	}
	identity := w.dst.ref.Name() // where a bucket or a directory is does not concern those who read a copy
	if w.dst.ref.isRegistry() {
		identity = w.dst.ref.host + "/" + w.dst.ref.path
	}
	signature, err := key.Sign(identity, subject)
	if err != nil {
		return err
	}
	layer := embed(mediaTypePayload, signature.Payload)
	layer.Annotations = map[string]string{annotationSignature: base64.StdEncoding.EncodeToString(signature.Value)}
	m, err := newSignatureManifest([]ocispec.Descriptor{layer})
	if err != nil {
		return err
	}
	g, err := w.dst.graphOf(ctx, m)
	if err != nil {
		return err
	}
	return w.attach(ctx, attachment{signatureTag(subject), g})
}

// newSignatureManifest dresses signatures as an image, as cosign does.
func newSignatureManifest(layers []ocispec.Descriptor) (backend.Manifest, error) {
	image := ocispec.Image{RootFS: ocispec.RootFS{Type: "layers"}}
	for _, layer := range layers {
		image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, layer.Digest)
	}
	config, err := json.Marshal(image)
	if err != nil {
		return backend.Manifest{}, err
	}
	m := ocispec.Manifest{MediaType: ocispec.MediaTypeImageManifest, Config: embed(ocispec.MediaTypeImageConfig, config), Layers: layers}
	m.SchemaVersion = 2
	return encodeManifest(m)
}

// embed describes data and carries it, which saves its readers a request.
func embed(mediaType string, data []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data)), Data: data}
}

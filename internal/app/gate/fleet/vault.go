package fleet

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/registry"
)

const (
	sealedType = "application/vnd.sbxkit.sealed-record.v1"
	// sealedSuffix makes the tag of a record from that of its snapshot.
	sealedSuffix = ".record"
	maxSealed    = 4 << 20
	minSealKey   = 32
)

// sealed is all that a node needs of a stored sandbox besides its snapshot.
type sealed struct {
	Record service.Record `json:"record"`
	Paused time.Time      `json:"paused"`
	// Ref names the snapshot by digest, so whoever can move a tag cannot put another in its place.
	Ref         string             `json:"ref"`
	Authorities inject.Authorities `json:"authorities,omitempty"`
}

// vault keeps sealed records in the store, beside their snapshots.
type vault struct {
	root    string
	options registry.Options
	cipher  cipher.AEAD
}

func openVault(root, keyFile string, options registry.Options) (*vault, error) {
	secret, err := os.ReadFile(keyFile)
	if secret = bytes.TrimSpace(secret); err == nil && len(secret) < minSealKey {
		err = fmt.Errorf("%s has %d bytes, and needs %d random ones", keyFile, len(secret), minSealKey)
	}
	if err != nil {
		return nil, errkind.Invalid(fmt.Errorf("reading the key that seals records from --secrets: %w", err))
	}
	key, err := hkdf.Key(sha256.New, secret, nil, sealedType, 32)
	if err != nil {
		return nil, err
	}
	block, _ := aes.NewCipher(key) // its size is right
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return &vault{strings.TrimSuffix(root, "/"), options, aead}, err
}

// newRef returns a place that was never used. A tenant's sandboxes share a repository,
// so the packs of their template are sent once.
func (v *vault) newRef(r service.Record) string {
	return fmt.Sprintf("%s/sbxgate-paused-%s:%s-%.8s", v.root, r.Tenant, cluster.MovedName(r.ID), service.NewID())
}

func (v *vault) open(ctx context.Context, text string) (_ registry.Store, tag string, _ error) {
	ref, err := registry.ParseRef(text)
	if err != nil {
		return nil, "", err
	}
	store, err := registry.Open(ctx, ref, v.options)
	if err != nil {
		return nil, "", err
	}
	return store.Origin(), ref.Tag, nil
}

// put binds the record to ref, so it cannot pass for another sandbox's, or for a later one.
func (v *vault) put(ctx context.Context, ref string, s sealed) error {
	store, tag, err := v.open(ctx, ref)
	if err != nil {
		return err
	}
	plain, err := json.Marshal(s)
	if err != nil {
		return err
	}
	data := v.cipher.Seal(nil, nil, plain, []byte(ref))
	manifest := ocispec.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest, Layers: []ocispec.Descriptor{},
		Config: ocispec.Descriptor{MediaType: sealedType, Digest: digest.FromBytes(data), Size: int64(len(data))},
	}
	if err := store.PutBlob(ctx, manifest.Config, func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }); err != nil {
		return err
	}
	manifest.Layers = append(manifest.Layers, manifest.Config) // some registries refuse a manifest with none
	text, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	return store.PutManifest(ctx, tag+sealedSuffix, text)
}

func (v *vault) get(ctx context.Context, ref string) (s sealed, err error) {
	defer func() {
		if errors.Is(err, errkind.ErrNotFound) { // which a caller would take for its own mistake
			err = errors.New(err.Error())
		}
	}()
	store, tag, err := v.open(ctx, ref)
	if err != nil {
		return s, err
	}
	text, err := store.ReadManifest(ctx, tag+sealedSuffix)
	var manifest ocispec.Manifest
	if err == nil {
		err = json.Unmarshal(text, &manifest)
	}
	if err != nil || manifest.Config.Digest.Validate() != nil {
		return s, fmt.Errorf("reading the record of %s: %w", ref, errors.Join(err, manifest.Config.Digest.Validate()))
	}
	blob, err := store.ReadBlob(ctx, manifest.Config.Digest, 0, -1)
	if err != nil {
		return s, err
	}
	defer blob.Close()
	data, err := io.ReadAll(io.LimitReader(blob, maxSealed))
	if err != nil {
		return s, err
	}
	plain, err := v.cipher.Open(nil, nil, data, []byte(ref))
	if err != nil {
		return s, fmt.Errorf("the record of %s was changed, or sealed with another %s", ref, cluster.SealFile)
	}
	err = json.Unmarshal(plain, &s)
	return s, err
}

// remove deletes a snapshot and its record, or what there is of them.
func (v *vault) remove(ctx context.Context, ref string) error {
	if ref == "" {
		return nil
	}
	store, tag, err := v.open(ctx, ref)
	if err != nil {
		return err
	}
	variants, err := registry.Variants(ctx, store, tag)
	if err != nil && !errors.Is(err, errkind.ErrNotFound) {
		return err
	}
	doomed := []string{tag + sealedSuffix, tag}
	for _, variant := range variants {
		doomed = append(doomed, variant.Digest.String())
	}
	for _, name := range doomed {
		if _, err := registry.Remove(ctx, store, name); err != nil && !errors.Is(err, errkind.ErrNotFound) {
			return err
		}
	}
	return nil
}

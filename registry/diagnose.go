package registry

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/s3store"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Finding is the outcome of trying one thing that a command needs of a store.
type Finding struct {
	// Command is "pull", "push" or "prune". The last stands for rm too.
	Command string
	// Need says what was tried, such as "list tags".
	Need string
	// Err is nil if that worked.
	Err error
	// Fix names the right or the feature that Err shows to be missing.
	Fix string
	// Optional says that the command works without it, but less well.
	Optional bool
}

// ErrUntried is the error of a Finding that an earlier failure kept from being tried.
var ErrUntried = errors.New("not tried, since it takes what failed before")

// Diagnose tries what a pull, a push and a prune need of a store. It writes a few
// small objects of its own, which it deletes if it may, and changes no other tag.
func Diagnose(ctx context.Context, store Store) []Finding {
	d := &diagnosis{repo: newWriter(store).dst, blob: []byte("sbxbuild doctor wrote this, and it may be deleted\n")}
	d.repo.opts.Attempts = min(d.repo.opts.Attempts, 3)
	if d.tryPull(ctx) {
		d.tryPush(ctx)
		// An interrupt must not leave our objects behind.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 4*undoTimeout)
		defer cancel()
		d.tryPrune(ctx)
	}
	return d.findings
}

// trialTag looks like the signature of nothing, so listings omit it and a prune takes it.
func trialTag() string { return referrersTag(digest.FromString("sbxbuild doctor")) + ".doctor" }

type diagnosis struct {
	repo     *repository
	findings []Finding

	blob      []byte
	manifests [2]backend.Manifest
	// What has been written so far.
	hasBlob, hasManifests, hasTag bool
}

// need is a thing to try, with the right that it takes in S3 and in a registry.
type need struct {
	command, what, inS3, inRegistry string
	optional                        bool
}

// try calls do if possible is true, and reports whether that worked.
func (d *diagnosis) try(n need, possible bool, do func() error) bool {
	f := Finding{Command: n.command, Need: n.what, Err: ErrUntried, Optional: n.optional}
	if possible {
		f.Err = do()
	}
	switch {
	case !possible || !isRefusal(f.Err) && !errors.Is(f.Err, errLacking):
	case d.repo.oci() != nil:
		f.Fix = n.inRegistry
	case d.repo.ref.scheme == schemeS3:
		f.Fix = n.inS3
	default:
		f.Fix = "give this user the right to read and write " + d.repo.ref.Repository()
	}
	d.findings = append(d.findings, f)
	return f.Err == nil
}

var errLacking = errors.New("a feature is lacking")

func lacking(text string) error { return errkind.Mark(errors.New(text), errLacking) }

// tryPull reports whether the store answers at all.
func (d *diagnosis) tryPull(ctx context.Context) bool {
	r := d.repo
	var (
		existing backend.Manifest
		err      error
	)
	d.try(need{command: "pull", what: "read " + r.ref.TagOrDigest(), inS3: "allow s3:GetObject, and s3:ListBucket if the tag does not exist",
		inRegistry: "log in with the right to pull (ECR: ecr:BatchGetImage)"}, true, func() error {
		existing, err = r.current(ctx, r.ref.TagOrDigest())
		return err
	})
	if unlessRefused(err) != nil && !errors.Is(err, snapshotfmt.ErrCorrupt) {
		return false
	}
	d.try(need{command: "pull", what: "tell that a tag is missing", inS3: "allow s3:ListBucket, or S3 reports a missing tag or signature as a denial",
		inRegistry: "create the repository, and log in with the right to pull"}, true, func() error {
		_, err := r.current(ctx, signatureTag(digest.FromString("sbxbuild doctor")))
		return err
	})
	if existing.Digest != "" {
		d.try(readBlobs, true, func() error {
			g, err := r.graphOf(ctx, existing)
			if err != nil || len(g.blobs) == 0 {
				return err
			}
			_, err = d.readRange(ctx, g.blobs[len(g.blobs)-1].Digest, 0, 1)
			return err
		})
	}
	return true
}

var readBlobs = need{command: "pull", what: "read part of a blob", inS3: "allow s3:GetObject on blobs/, and kms:Decrypt if a KMS key encrypts them",
	inRegistry: "allow reads of blobs (ECR: ecr:GetDownloadUrlForLayer), and let this machine reach where they are redirected"}

func (d *diagnosis) readRange(ctx context.Context, blob digest.Digest, offset, length int64) ([]byte, error) {
	body, err := d.repo.ReadBlob(ctx, blob, offset, length)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func (d *diagnosis) tryPush(ctx context.Context) {
	r, blob := d.repo, digest.FromBytes(d.blob)
	d.tryLeases(ctx)
	d.hasBlob = d.try(need{command: "push", what: "write a blob", inS3: "allow s3:PutObject on blobs/",
		inRegistry: "log in with the right to push (ECR: ecr:InitiateLayerUpload, ecr:UploadLayerPart and ecr:CompleteLayerUpload)"},
		true, func() error { return r.putBytes(ctx, d.blob) })
	d.try(need{command: "push", what: "look for a blob", inS3: "allow s3:GetObject on blobs/",
		inRegistry: "allow HEAD requests for blobs (ECR: ecr:BatchCheckLayerAvailability)"}, d.hasBlob, func() error {
		_, err := r.stat(ctx, blob)
		return err
	})
	readBack := readBlobs
	readBack.what = "read part of a new blob"
	if d.hasBlob {
		d.try(readBack, true, func() error {
			part, err := d.readRange(ctx, blob, 3, 9)
			if err == nil && !bytes.Equal(part, d.blob[3:12]) {
				return errors.New("the store gave other bytes than were written")
			}
			return err
		})
	}
	d.hasManifests = d.try(need{command: "push", what: "write a template's manifest", inS3: "allow s3:PutObject on blobs/",
		inRegistry: "allow manifests (ECR: ecr:PutImage); the registry must take OCI artifacts of any type, with embedded data"},
		d.hasBlob, func() error { return d.putManifests(ctx) })
	w := newWriter(r)
	w.warned = true // a finding says it
	move := func(m backend.Manifest) func() error {
		return func() error {
			_, _, err := w.update(ctx, trialTag(), nil, func(backend.Manifest) (backend.Manifest, error) { return m, nil })
			return err
		}
	}
	d.hasTag = d.try(need{command: "push", what: "write a tag", inS3: "allow s3:PutObject on tags/", inRegistry: "allow tags of any name"},
		d.hasManifests, move(d.manifests[0]))
	d.try(need{command: "push", what: "move a tag", inS3: "allow objects in tags/ to be overwritten",
		inRegistry: "make the repository's tags mutable, or push under a new tag each time"}, d.hasTag, move(d.manifests[1]))
	if r.ref.scheme == schemeS3 {
		d.try(need{command: "push", what: "compare and swap", optional: true,
			inS3: "none is needed unless jobs race for one tag: the server then promises no more than a registry"}, d.hasTag, func() error {
			if !r.swapsAtomically() {
				return lacking("the server refuses or ignores conditional writes (If-Match and If-None-Match)")
			}
			return nil
		})
	}
}

// putManifests writes two that have a template's media types.
func (d *diagnosis) putManifests(ctx context.Context) (err error) {
	for i := range d.manifests {
		m := ocispec.Manifest{
			MediaType: ocispec.MediaTypeImageManifest, ArtifactType: snapshotfmt.ArtifactType, Config: embed(snapshotfmt.MediaTypeConfig, trialConfig),
			Layers:      []ocispec.Descriptor{{MediaType: snapshotfmt.MediaTypePack, Digest: digest.FromBytes(d.blob), Size: int64(len(d.blob))}},
			Annotations: map[string]string{"io.sbxkit.doctor": fmt.Sprint(i)},
		}
		m.SchemaVersion = 2
		if d.manifests[i], err = encodeManifest(m); err == nil && i == 0 {
			err = d.repo.putBytes(ctx, trialConfig)
		}
		if err == nil {
			err = d.repo.putManifest(ctx, d.manifests[i])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var trialConfig = []byte(`{"sbxbuild":"doctor"}`)

func (d *diagnosis) tryLeases(ctx context.Context) {
	r := d.repo
	if r.oci() != nil {
		return
	}
	l := r.newLease(ctx, backend.PushLease, pushLeaseTTL)
	defer l.stop()
	written := d.try(need{command: "push", what: "write a lease", inS3: "allow s3:PutObject on leases/"}, true, func() error {
		return l.add(ctx, []digest.Digest{digest.FromBytes(d.blob)})
	})
	d.try(need{command: "push", what: "read leases", inS3: "allow s3:ListBucket, and s3:GetObject on leases/"}, true, func() error {
		_, _, err := r.leased(ctx, "")
		return err
	})
	d.try(need{command: "push", what: "end a lease", optional: true,
		inS3: "allow s3:DeleteObject on leases/, or each push holds its blobs for 15 minutes"}, written, func() (err error) {
		for id := range l.records {
			err = r.deleteLease(ctx, id)
		}
		return err
	})
}

func (d *diagnosis) tryPrune(ctx context.Context) {
	r := d.repo
	d.try(need{command: "prune", what: "list tags", inS3: "allow s3:ListBucket", inRegistry: "allow lists of tags (ECR: ecr:ListImages), which ls needs too"},
		true, func() error {
			_, err := r.tags(ctx)
			return err
		})
	const allowDeletion = "turn deletion on and allow it (ECR: ecr:BatchDeleteImage), or use the registry's own retention rules"
	d.try(need{command: "prune", what: "delete a tag", inS3: "allow s3:DeleteObject on tags/", inRegistry: allowDeletion},
		d.hasTag, func() error { return r.deleteTag(ctx, trialTag()) })
	if store, ok := r.backend.(backend.Sweepable); ok {
		d.trySweep(ctx, store)
		return
	}
	d.try(need{command: "prune", what: "delete a build", inRegistry: allowDeletion}, d.hasTag, func() error {
		if err := r.setTag(ctx, trialTag(), d.manifests[1], backend.Expect{}); err != nil {
			_ = r.deleteDigest(ctx, d.manifests[1].Digest) // tags are immutable, which has its own finding
			return r.deleteManifest(ctx, d.manifests[0], trialTag())
		}
		_ = r.deleteDigest(ctx, d.manifests[0].Digest) // the next deletion fails too, then
		return r.deleteManifest(ctx, d.manifests[1], trialTag())
	})
}

func (d *diagnosis) trySweep(ctx context.Context, store backend.Sweepable) {
	r := d.repo
	d.try(need{command: "prune", what: "list blobs", inS3: "allow s3:ListBucket"}, true, func() error {
		return r.retry(ctx, "listing blobs", func() error {
			_, err := store.Blobs(ctx)
			return err
		})
	})
	d.try(need{command: "prune", what: "delete a blob", inS3: "allow s3:DeleteObject on blobs/"}, d.hasBlob, func() error {
		for _, blob := range []digest.Digest{d.manifests[0].Digest, d.manifests[1].Digest, digest.FromBytes(trialConfig), digest.FromBytes(d.blob)} {
			if blob == "" {
				continue
			}
			if err := r.retry(ctx, "deleting a blob", func() error { return store.DeleteBlob(ctx, blob) }); err != nil {
				return err
			}
		}
		return nil
	})
	if bucket, ok := store.(*s3store.Store); ok {
		d.try(need{command: "prune", what: "free space", optional: true,
			inS3: "add a lifecycle rule that expires noncurrent versions and delete markers"}, true, func() error {
			if bucket.KeepsVersions(ctx) {
				return lacking("the bucket is versioned, so what is deleted is still stored and billed")
			}
			return nil
		})
	}
}

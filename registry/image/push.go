package image

import (
	"bytes"
	"context"
	"io"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sync/errgroup"
)

func push(ctx context.Context, reference string, blobs []Layer, manifest Layer) error {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return err
	}
	pusher, err := remote.NewPusher(remoteOptions()...)
	if err != nil {
		return err
	}
	group, uploadCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelTransfers)
	for _, blob := range blobs {
		group.Go(func() error {
			layer, err := partial.CompressedToLayer(upload{blob})
			if err != nil {
				return err
			}
			return pusher.Upload(uploadCtx, ref.Context(), layer)
		})
	}
	if err = group.Wait(); err == nil {
		err = pusher.Put(ctx, ref, upload{manifest})
	}
	return explain(err, ref.Context())
}

// upload is a blob in go-containerregistry's terms.
type upload struct{ blob Layer }

func (u upload) Digest() (v1.Hash, error)            { return v1.NewHash(u.blob.Digest.String()) }
func (u upload) Compressed() (io.ReadCloser, error)  { return u.blob.Open() }
func (u upload) Size() (int64, error)                { return u.blob.Size, nil }
func (u upload) MediaType() (types.MediaType, error) { return types.MediaType(u.blob.MediaType), nil }

func (u upload) RawManifest() ([]byte, error) {
	var buf bytes.Buffer
	err := u.blob.copyTo(&buf)
	return buf.Bytes(), err
}

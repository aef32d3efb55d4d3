package dockerfile

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/image"
)

// step is an instruction that makes a layer.
type step struct {
	at          position
	stage, text string
	action      action
	// inputs are all that the step reads, but for parent and other stages.
	inputs         inputs
	origins        []*origin
	parent, result *state
}

// action makes a step's layer.
type action interface {
	// write writes the layer as a plain tar.
	write(ctx context.Context, b *Build, s *step, layer io.Writer) error
}

// state is the files of a stage between two steps.
type state struct {
	// planned digests the inputs of every step up to here. Plan sets it.
	planned string
	// id digests their layers too, since RUN gives other files each time it
	// runs, and a layer only fits on the very files that it was made on.
	id      string
	layers  []image.Layer
	isImage bool
	// depth is the most layers that it can have.
	depth int
}

func imageState(layers []image.Layer) *state {
	id := hashLayers(layers)
	return &state{planned: id, id: id, layers: layers, isImage: true, depth: len(layers)}
}

// hashLayers uses the digests that are verified when layers are read. A diff ID
// is only a claim, by which one image could plant files in the builds of another.
func hashLayers(layers []image.Layer) string {
	digests := make([]string, len(layers))
	for i, layer := range layers {
		digests[i] = layer.Digest.String()
	}
	return hash(digests...)
}

// hash digests a list of strings, in which no two lists look alike.
func hash(parts ...string) string {
	digester := digest.SHA256.Digester()
	for _, part := range parts {
		fmt.Fprintf(digester.Hash(), "%d:%s", len(part), part)
	}
	return digester.Digest().String()
}

// inputs holds the digest of each thing that a step reads, under the name by
// which a user is told that it has changed.
type inputs map[string]string

func (in inputs) add(name string, value ...string) { in[name] = hash(value...) }

func (in inputs) digest() string {
	parts := make([]string, 0, 2*len(in))
	for _, name := range slices.Sorted(maps.Keys(in)) {
		parts = append(parts, name, in[name])
	}
	return hash(parts...)
}

// others returns the stages and images that s reads, each by id(state).
func (s *step) others(id func(*state) string) inputs {
	others := inputs{}
	for i, o := range s.origins {
		if o.kind == fromStage {
			others.add(fmt.Sprint(i), id(o.stage.files))
		}
	}
	return others
}

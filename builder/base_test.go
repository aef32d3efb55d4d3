package builder

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func dirRef(t *testing.T, rest string) registry.Ref {
	return fatal.Must(registry.ParseRef("file://" + filepath.Join(t.TempDir(), rest)))
}

// publishSnapshot takes a made-up snapshot through the stages that need no VM.
func publishSnapshot(t *testing.T, opts Options, snapshot snapshottest.Options, inventory snapshotfmt.Inventory) (*Result, error) {
	t.Helper()
	opts.Recipe = fatal.Must(recipe.Parse("template.yaml", []byte("name: demo\nfrom: scratch")))
	if err := opts.complete(); err != nil {
		t.Fatal(err)
	}
	j := fatal.Must(newJob(t.Context(), t.TempDir(), "", nil, nil))
	snapshot.Pages = cmp.Or(snapshot.Pages, 64)
	b := &build{job: j, opts: opts, bundle: snapshottest.NewBundle(t, snapshot), inventory: &inventory, kernel: new(kernel.Kernel)}
	b.platform = b.bundle.Config.Platform
	return j.finish(inOrder(t.Context(), b.findBase, b.pack, b.compare, b.store, b.push))
}

func mustPublish(t *testing.T, opts Options, snapshot snapshottest.Options) *Result {
	t.Helper()
	result, err := publishSnapshot(t, opts, snapshot, snapshotfmt.Inventory{})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestWhatABuildInherits(t *testing.T) {
	ours, theirs := fatal.Must(sign.GenerateKey()), fatal.Must(sign.GenerateKey())
	for name, c := range map[string]struct {
		before, now Options
		inherits    bool
		warning     string
	}{
		"what the tag names":         {inherits: true},
		"nothing with NoBase":        {now: Options{NoBase: true}},
		"a base that it signed":      {before: Options{Signer: ours}, now: Options{Signer: ours}, inherits: true},
		"no unsigned base":           {now: Options{Signer: ours}, warning: "only from a signed base"},
		"no base of another key":     {before: Options{Signer: theirs}, now: Options{Signer: ours}, warning: "only from a signed base"},
		"a base of its previous key": {before: Options{Signer: theirs}, now: Options{Signer: ours, BaseKeys: sign.Keys{theirs.Public()}}, inherits: true},
	} {
		t.Run(name, func(t *testing.T) {
			ref := dirRef(t, "demo:nightly")
			c.before.Push, c.now.Push = ref, ref
			first := mustPublish(t, c.before, snapshottest.Options{Seed: 1})
			second := mustPublish(t, c.now, snapshottest.Options{Seed: 2})
			if inherits := second.Size.Inherited > 0; inherits != c.inherits || inherits != (second.Base.Digest == first.Digest) {
				t.Errorf("inherited %d bytes from %s", second.Size.Inherited, second.Base)
			}
			if got := strings.Join(second.Warnings, "\n"); !strings.Contains(got, c.warning) || c.warning == "" && got != "" {
				t.Errorf("warnings: %q, want %q", got, c.warning)
			}
		})
	}
}

func TestAnotherTemplateAsBase(t *testing.T) {
	other := mustPublish(t, Options{Push: dirRef(t, "other:v1")}, snapshottest.Options{Seed: 1})
	result := mustPublish(t, Options{Push: dirRef(t, "demo:v1"), Base: other.Push.Ref}, snapshottest.Options{Seed: 2})
	if result.Size.Inherited == 0 || result.Push.Linked < result.Size.Inherited {
		t.Errorf("inherited %d bytes and linked %d", result.Size.Inherited, result.Push.Linked)
	}
	_, err := publishSnapshot(t, Options{Base: other.Push.Ref.WithTag("typo")}, snapshottest.Options{}, snapshotfmt.Inventory{})
	if !errors.Is(err, registry.ErrNotFound) {
		t.Errorf("a base that is missing: got %v", err)
	}
}

func TestTheVariantForTheSameHostsIsTheBase(t *testing.T) {
	opts := Options{Push: dirRef(t, "demo:nightly")}
	qemu := func(version string) snapshotfmt.Platform {
		return snapshotfmt.Platform{Arch: "amd64", VMM: "qemu", SnapshotVersion: version, Emulated: true}
	}
	ours := mustPublish(t, opts, snapshottest.Options{Seed: 1, Platform: qemu("7.2")})
	mustPublish(t, opts, snapshottest.Options{Seed: 2, Platform: qemu("9.0")})
	if got := mustPublish(t, opts, snapshottest.Options{Seed: 3, Platform: qemu("7.2")}).Base.Digest; got != ours.Digest {
		t.Errorf("the base is %s, want %s", got, ours.Digest)
	}
}

func TestABuildMendsATagWhoseBaseIsDamaged(t *testing.T) {
	for _, lost := range []string{snapshotfmt.MediaTypePack, snapshotfmt.MediaTypeHashes, snapshotfmt.MediaTypeIndex} {
		opts := Options{Push: dirRef(t, "demo:nightly")}
		first := mustPublish(t, opts, snapshottest.Options{Seed: 1})
		blobs := filepath.Join(strings.TrimPrefix(opts.Push.Repository(), "file://"), "blobs", "sha256")
		for _, layer := range fatal.Must(snapshotfmt.ParseManifest(fatal.Must(os.ReadFile(filepath.Join(blobs, first.Digest.Encoded()))))).Layers {
			if layer.MediaType == lost {
				os.Remove(filepath.Join(blobs, layer.Digest.Encoded()))
			}
		}
		if second := mustPublish(t, opts, snapshottest.Options{Seed: 2}); second.Size.Inherited > 0 || len(second.Warnings) != 1 {
			t.Errorf("with no %s: inherited %d bytes, warnings %q", lost, second.Size.Inherited, second.Warnings)
		}
	}
}

func TestMaxSizeKeepsTheTagWhereItIs(t *testing.T) {
	opts := Options{Push: dirRef(t, "demo:nightly")}
	first := mustPublish(t, opts, snapshottest.Options{Seed: 1})
	opts.Limits.MaxSize = first.Size.Total
	result, err := publishSnapshot(t, opts, snapshottest.Options{Seed: 2, Pages: 128}, snapshotfmt.Inventory{})
	if !errors.Is(err, ErrGate) || result.Failure.Stage != "pack" || result.Gates[0].Passed {
		t.Fatalf("got %v, %+v", err, result.Gates)
	}
	store := fatal.Must(registry.Open(t.Context(), opts.Push, registry.Options{}))
	if got := fatal.Must(registry.Variants(t.Context(), store, "nightly"))[0].Digest; got != first.Digest {
		t.Errorf("the tag moved to %s", got)
	}
}

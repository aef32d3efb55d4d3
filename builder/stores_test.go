package builder

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
)

func TestAFirstBuildPushesToARegistryThatCreatesOnPush(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	quay := testserver.Imitate(t, testserver.Registry(t).URL, testserver.CreatesOnPush())
	result := mustPublish(t, Options{Push: fatal.Must(registry.ParseRef(quay + "/demo:nightly"))}, snapshottest.Options{})
	if result.Push.TagDigest != result.Digest {
		t.Errorf("the tag names %s, not %s", result.Push.TagDigest, result.Digest)
	}
}

func TestImagesComeByTheConfiguredRoute(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := testserver.Registry(t)
	layout := testimage.Layout(t, testimage.Options{}, testimage.Tar(t, testimage.File("a", "b")))
	want := fatal.Must(image.Write(t.Context(), server.Ref("base:v"), fatal.Must(image.Open(t.Context(), layout, image.Options{}))))
	for name, route := range testserver.ClosedNetwork(t, server, "base:v") {
		dir := t.TempDir()
		dirs := fatal.Must(home.Find(filepath.Join(dir, "home")))
		fatal.If(t, os.MkdirAll(dirs.Config, 0o700))
		fatal.If(t, os.WriteFile(dirs.ConfigFile(), []byte(route.Config), 0o600))
		fatal.If(t, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM "+strings.TrimPrefix(route.Image, "http://")), 0o600))
		j := fatal.Must(newJob(t.Context(), filepath.Join(dir, "home"), "", nil, nil))
		for _, text := range []string{"from: " + route.Image, "dockerfile: Dockerfile"} {
			r := fatal.Must(recipe.Parse(filepath.Join(dir, "template.yaml"), []byte("name: demo\n"+text)))
			b := &build{job: j, opts: Options{Recipe: r}, recipe: r, source: newSource(t.Context())}
			if err := b.openSource(t.Context()); err != nil || b.source.digest != want {
				t.Errorf("%s by %s: got %s, %v", text, name, b.source.digest, err)
			}
			b.source.close()
		}
		// The image is read, and found to hold no kernel.
		if _, err := kernel.LoadVia(t.Context(), route.Image, dirs.Kernels(), j.stores.images, nil); err == nil || !strings.Contains(err.Error(), "vmlinu") {
			t.Errorf("a kernel by %s: got %v", name, err)
		}
		fatal.Must(j.finish(nil))
	}
}

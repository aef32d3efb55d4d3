package bench

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func BenchmarkBuildWithNothingChanged(b *testing.B) {
	ref, image := shipped(b, "chromium"), baseImage(b, "chromium")
	took := medians(5, func() time.Duration {
		var out string
		took := timed(func() {
			out = run(b, tool(benchHome, "sbxbuild", "build", "--json", "../templates/chromium", "-t", ref, "--from", image))
		})
		var result struct{ Unchanged bool }
		if fatal.If(b, json.Unmarshal([]byte(out), &result)); !result.Unchanged {
			b.Fatalf("it built again: %s", out)
		}
		return took
	})[0]
	bound(b, "Build with nothing changed", formatTime(took), "1 s", took <= time.Second)
}

// BenchmarkPushAndPullARebuild counts the bytes on the wire for two nights.
func BenchmarkPushAndPullARebuild(b *testing.B) {
	first, second := openBuilt(b, shipped(b, "chromium")), openBuilt(b, chromiumRebuilt(b))
	proxy := testserver.Proxy(b, testserver.Registry(b).URL)
	ref, node := proxy.Host+"/chromium:nightly", b.TempDir()
	local := storeAt(b, "file://"+b.TempDir()+"/packed")
	night := func(t *built, base *snapshotfmt.Base) (template *snapshotfmt.Template, push func()) {
		packed, err := snapshotfmt.Pack(b.Context(), t.bundle, local, snapshotfmt.PackOptions{Hot: t.hot, Base: base})
		fatal.If(b, err)
		template, err = snapshotfmt.Open(b.Context(), local, packed.Manifest)
		fatal.If(b, err)
		return template, func() {
			_, err := registry.Publish(b.Context(), storeAt(b, ref), "nightly", packed.Manifest, registry.PublishOptions{From: []registry.Store{local}})
			fatal.If(b, err)
		}
	}
	template, push := night(first, nil)
	boundHeap(b, "Peak heap, push", 300*units.MiB, push)
	run(b, tool(node, "sbxpull", "pull", ref))

	_, push = night(second, loadBase(b, template))
	proxy.Traffic()
	push()
	pushed := proxy.Traffic().BytesUp
	run(b, tool(node, "sbxpull", "pull", ref))
	compareSizes(b, "Pull of a rebuild", proxy.Traffic().BytesDown, "its push", pushed, 1.1)
}

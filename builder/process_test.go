package builder

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// storedImage builds a Dockerfile that runs nothing, stores the image, and opens it again.
func storedImage(t *testing.T, text string) *image.Image {
	t.Helper()
	dir := t.TempDir()
	file, name := filepath.Join(dir, "Dockerfile"), "oci:"+filepath.Join(dir, "layout")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	check(os.WriteFile(file, []byte(text), 0o644))
	plan, err := dockerfile.Plan(t.Context(), dockerfile.Options{File: file, CacheDir: t.TempDir()})
	check(err)
	defer plan.Close()
	img, _, err := plan.Run(t.Context())
	check(err)
	_, err = image.Write(t.Context(), name, img)
	check(err)
	img, err = image.Open(t.Context(), name, image.Options{})
	check(err)
	return img
}

func TestImageSettingsReachTheTemplate(t *testing.T) {
	for instructions, want := range map[string]snapshotfmt.Process{
		"VOLUME /b/ a\nVOLUME [\"/b\"]": {Volumes: []string{"/a", "/b"}},
		"STOPSIGNAL SIGQUIT":            {StopSignal: "SIGQUIT"},
		"HEALTHCHECK --interval=2s --retries=5 CMD test -e /note": {
			HealthCheck: &snapshotfmt.HealthCheck{Argv: []string{"/bin/sh", "-c", "test -e /note"}, Interval: 2 * time.Second, Retries: 5}},
		"HEALTHCHECK CMD ok\nSHELL [\"zsh\", \"-c\"]": {HealthCheck: &snapshotfmt.HealthCheck{Argv: []string{"zsh", "-c", "ok"}}},
		"HEALTHCHECK CMD [\"a\", \"b\"]":              {HealthCheck: &snapshotfmt.HealthCheck{Argv: []string{"a", "b"}}},
		"HEALTHCHECK CMD a\nHEALTHCHECK NONE":         {},
	} {
		settings, err := storedImage(t, "FROM scratch\n"+instructions).Settings()
		if err != nil {
			t.Fatal(err)
		}
		got := processOf(settings, &recipe.Recipe{})
		if diff := cmp.Diff(got, processOf(imageSettings(got), &recipe.Recipe{})); diff != "" {
			t.Errorf("%s, in an exported image:\n%s", instructions, diff)
		}
		got.Env = nil
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", instructions, diff)
		}
	}
}

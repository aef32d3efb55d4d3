package image_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
}

func gzipped(data []byte) []byte {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	fatal.Must(w.Write(data))
	w.Close()
	return buf.Bytes()
}

// sample has a plain layer that repeats, and a gzipped one between.
func sample(t testing.TB) string {
	repeated := testimage.Tar(t, testimage.File("a", "lower"))
	return testimage.Layout(t, testimage.Options{Env: []string{"K=v"}},
		repeated, gzipped(testimage.Tar(t, testimage.File("a", "replaced"), testimage.File("b", "upper"))), repeated)
}

func layoutDir(name string) string { return strings.Split(name, ":")[1] }

func expectSample(t *testing.T, name string, opts image.Options) *image.Image {
	t.Helper()
	img, err := image.Open(t.Context(), name, opts)
	fatal.If(t, err)
	tree, err := rootfs.Load(t.Context(), t.TempDir(), rootfs.Layers(img.Layers))
	fatal.If(t, err)
	defer tree.Close()
	got := fmt.Sprintf("%s %s %s", fatal.Must(fs.ReadFile(tree, "a")), fatal.Must(fs.ReadFile(tree, "b")), img.Config.Config.Env)
	if got != "lower upper [K=v]" || digest.Digest(img.Digest).Validate() != nil || img.Layers[0].DiffID != img.Layers[2].DiffID {
		t.Errorf("%s has %q and digest %q", name, got, img.Digest)
	}
	return img
}

func skopeo(t *testing.T, args ...string) {
	t.Helper()
	args = append([]string{"--insecure-policy", "copy", "--quiet", "--src-tls-verify=false", "--dest-tls-verify=false"}, args...)
	if out, err := exec.Command(testimage.Tool(t, "skopeo"), args...).CombinedOutput(); err != nil {
		t.Fatalf("skopeo %q: %v\n%s", args, err, out)
	}
}

func TestReadsWhatSkopeoWrites(t *testing.T) {
	source, dir := sample(t), t.TempDir()
	skopeo(t, source, "oci-archive:"+dir+"/oci.tar:v1")
	skopeo(t, source, "docker-archive:"+dir+"/docker.tar:example/kit:v1")
	skopeo(t, "--dest-compress-format=zstd", "docker-archive:"+dir+"/docker.tar", "oci:"+dir+"/zstd:v1")
	fatal.If(t, os.WriteFile(dir+"/docker.tgz", gzipped(fatal.Must(os.ReadFile(dir+"/docker.tar"))), 0o644))
	for _, name := range []string{
		"oci-archive:oci.tar", "oci-archive:oci.tar:v1", "oci:zstd", "oci:" + dir + "/zstd:v1", "docker-archive:docker.tar",
		"docker-archive:docker.tar:example/kit:v1", "docker-archive:docker.tar:@0", "docker-archive:docker.tgz",
	} {
		img := expectSample(t, name, image.Options{BaseDir: dir})
		if strings.Contains(name, "zstd") != (img.Layers[1].MediaType == ocispec.MediaTypeImageLayerZstd) {
			t.Errorf("%s has a layer of type %s", name, img.Layers[1].MediaType)
		}
	}
}

func TestSkopeoReadsWhatWeWrite(t *testing.T) {
	img, dir := expectSample(t, sample(t), image.Options{}), t.TempDir()
	for i, dest := range []string{"oci:%s/new/layout:v1", "oci-archive:%s/oci.tar", "docker-archive:%s/docker.tar:kit:v1", "docker-archive:%s/bare.tar"} {
		dest = fmt.Sprintf(dest, dir)
		if got := fatal.Must(image.Write(t.Context(), dest, img)); got != img.Digest || expectSample(t, dest, image.Options{}).Digest != got {
			t.Errorf("%s has another digest", dest)
		}
		copied := fmt.Sprintf("oci:%s/copy:%d", dir, i)
		skopeo(t, dest, copied)
		expectSample(t, copied, image.Options{})
	}
}

func TestLayoutKeepsItsOtherTags(t *testing.T) {
	name := sample(t)
	layout := strings.TrimSuffix(name, ":latest")
	empty := fatal.Must(image.Open(t.Context(), "scratch", image.Options{}))
	fatal.Must(image.Write(t.Context(), layout+":other", expectSample(t, layout, image.Options{})))
	fatal.Must(image.Write(t.Context(), layout+":other", empty))
	expectSample(t, name, image.Options{})
	if got := fatal.Must(image.Open(t.Context(), layout+":other", image.Options{})); got.Digest != empty.Digest || len(got.Layers) != 0 {
		t.Errorf("the tag names %+v", got)
	}
	_, err := image.Open(t.Context(), layout, image.Options{})
	wantError(t, err, `add :TAG, one of "latest" "other"`)
}

func TestWriteFollowsAChangedConfig(t *testing.T) {
	img, dest := expectSample(t, sample(t), image.Options{}), "oci:"+t.TempDir()
	img.RawConfig = bytes.Replace(img.RawConfig, []byte("{"), []byte(`{"docker_version":"1",`), 1)
	for _, user := range []string{"", "changed"} {
		img.Config.Config.User = user
		fatal.Must(image.Write(t.Context(), dest, img))
		got := expectSample(t, dest, image.Options{})
		if got.Config.Config.User != user || user == "" && !bytes.Equal(got.RawConfig, img.RawConfig) {
			t.Errorf("the configuration is %s", got.RawConfig)
		}
	}
}

func foreignArch() string {
	return map[bool]string{true: "arm64", false: "amd64"}[runtime.GOARCH == "amd64"]
}

func addBlob(t *testing.T, dir, mediaType string, v any) ocispec.Descriptor {
	data := fatal.Must(json.Marshal(v))
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	fatal.If(t, os.WriteFile(filepath.Join(dir, "blobs/sha256", desc.Digest.Encoded()), data, 0o644))
	return desc
}

func indexOf(manifests ...ocispec.Descriptor) map[string]any {
	return map[string]any{"schemaVersion": 2, "mediaType": ocispec.MediaTypeImageIndex, "manifests": manifests}
}

// multiPlatform has the sample last, after a foreign image, an attestation and
// an empty image for a newer CPU.
func multiPlatform(t *testing.T) string {
	name := sample(t)
	dir := layoutDir(name)
	for i, platform := range []ocispec.Platform{
		{OS: "linux", Architecture: runtime.GOARCH, Variant: "v9"}, {OS: "unknown", Architecture: "unknown"}, {OS: "linux", Architecture: foreignArch()},
	} {
		fatal.Must(image.Write(t.Context(), fmt.Sprintf("oci:%s:%d", dir, i), fatal.Must(image.New(ocispec.Image{Platform: platform}, nil))))
	}
	var index ocispec.Index
	fatal.If(t, json.Unmarshal(fatal.Must(os.ReadFile(dir+"/index.json")), &index))
	all := addBlob(t, dir, ocispec.MediaTypeImageIndex, indexOf(append(index.Manifests[1:], index.Manifests[0])...))
	all.Annotations = map[string]string{ocispec.AnnotationRefName: "latest"}
	fatal.If(t, os.WriteFile(dir+"/index.json", fatal.Must(json.Marshal(indexOf(all))), 0o644))
	return name
}

func TestPlatforms(t *testing.T) {
	multi := multiPlatform(t)
	expectSample(t, multi, image.Options{})
	if got := fatal.Must(image.Open(t.Context(), multi, image.Options{Arch: foreignArch()})); got.Config.Architecture != foreignArch() {
		t.Errorf("picked %s", got.Config.Architecture)
	}
	_, err := image.Open(t.Context(), multi, image.Options{Arch: "riscv64"})
	wantError(t, err, "it is for linux/amd64, linux/arm64, and the guest is linux/riscv64")

	foreign, archive := testimage.Layout(t, testimage.Options{Arch: foreignArch()}), "docker-archive:"+t.TempDir()+"/a.tar"
	fatal.Must(image.Write(t.Context(), archive, fatal.Must(image.Open(t.Context(), foreign, image.Options{Arch: foreignArch()}))))
	for _, name := range []string{foreign, archive} {
		_, err := image.Open(t.Context(), name, image.Options{})
		if wantError(t, err, "linux/amd64", "linux/arm64"); !errors.Is(err, image.ErrPlatform) {
			t.Errorf("%v is not ErrPlatform", err)
		}
	}
}

func TestDamagedBlobs(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{
		"flipped":   func(b []byte) []byte { b[len(b)/2] ^= 1; return b },
		"truncated": func(b []byte) []byte { return b[:len(b)/2] },
		"longer":    func(b []byte) []byte { return append(b, make([]byte, 512)...) },
	} {
		source := sample(t)
		for _, blob := range fatal.Must(filepath.Glob(layoutDir(source) + "/blobs/sha256/*")) {
			whole := fatal.Must(os.ReadFile(blob))
			fatal.If(t, os.WriteFile(blob, damage(bytes.Clone(whole)), 0o644))
			img, err := image.Open(t.Context(), source, image.Options{})
			if err == nil {
				_, err = rootfs.Write(t.Context(), t.TempDir()+"/fs", rootfs.Layers(img.Layers), rootfs.Options{})
			}
			if wantError(t, err, filepath.Base(blob)); !errors.Is(err, image.ErrCorrupt) {
				t.Errorf("%s: %v is not ErrCorrupt", name, err)
			}
			fatal.If(t, os.WriteFile(blob, whole, 0o644))
		}
	}
}

func TestMistakesNameTheFix(t *testing.T) {
	name := sample(t)
	dir := layoutDir(name)
	fatal.Must(image.Write(t.Context(), "oci-archive:"+dir+"/oci.tar", expectSample(t, name, image.Options{})))
	fatal.If(t, os.WriteFile(dir+"/plain.tar", testimage.Tar(t, testimage.File("f", "")), 0o644))
	for name, want := range map[string]string{
		"oci:":                               "write oci:PATH",
		"oci:" + dir + ":v2":                 `no tag "v2", only "latest"`,
		"oci:" + dir + "/oci.tar":            "write oci-archive:",
		"oci:" + dir + "/blobs":              "no OCI layout is there",
		"oci-archive:" + dir:                 "write oci:" + dir,
		"oci-archive:" + dir + "/no.tar":     "no such file",
		"oci-archive:" + dir + "/plain.tar":  "docker-archive:FILE",
		"docker-archive:" + dir + "/oci.tar": "write oci-archive:FILE",
		"docker-daemon:debian:latest":        "docker save",
		dir:                                  "a path needs its kind",
		"file://" + dir:                      "write HOST/REPO:TAG",
		"127.0.0.1:1/Upper:v1":               "lower case",
	} {
		_, err := image.Open(t.Context(), name, image.Options{})
		wantError(t, err, want)
	}
	for _, bare := range []string{"out", "team/kit:v1"} {
		wantError(t, image.CheckDestination(bare), "it names no registry")
	}
}

// A manifest, an index and a Docker archive's list, all in one archive.
func FuzzArchive(f *testing.F) {
	const config = `{"os":"linux","rootfs":{"diff_ids":["sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"]}}`
	f.Add(`[{"Config":"config","Layers":["layer"]}]`, config, "")
	f.Add(`{"schemaVersion":2,"config":{"mediaType":"application/vnd.oci.image.config.v1+json",$CONFIG},"layers":[{"mediaType":"a.tar",$LAYER}]}`, config, "x")
	f.Add(`{"schemaVersion":2,"manifests":[{"digest":"sha256:../../x","size":1},{"digest":""}]}`, config, "x")
	f.Fuzz(func(t *testing.T, manifest, config, layer string) {
		describe := func(s string) string { return fmt.Sprintf(`"digest":%q,"size":%d`, digest.FromString(s), len(s)) }
		manifest = strings.NewReplacer("$CONFIG", describe(config), "$LAYER", describe(layer)).Replace(manifest)
		members := []testimage.Entry{testimage.File("index.json", `{"manifests":[{`+describe(manifest)+`}]}`)}
		for name, content := range map[string]string{"manifest.json": manifest, "config": config, "layer": layer} {
			blob := "blobs/sha256/" + digest.FromString(content).Encoded()
			members = append(members, testimage.File(blob, content), testimage.Symlink(name, blob))
		}
		path := t.TempDir() + "/a.tar"
		fatal.If(t, os.WriteFile(path, testimage.Tar(t, members...), 0o644))
		for _, transport := range []string{"oci-archive:", "docker-archive:"} {
			img, err := image.Open(t.Context(), transport+path, image.Options{})
			if err != nil {
				continue
			}
			for _, l := range img.Layers {
				if r, err := l.Open(); err == nil {
					if data, err := io.ReadAll(r); err == nil && l.Digest.Algorithm().FromBytes(data) != l.Digest {
						t.Errorf("%q passed for %s", data, l.Digest)
					}
				}
			}
		}
	})
}

package image

import (
	"archive/tar"
	"bytes"
	"io"
	"testing"

	"github.com/sbxkit/sbxkit/registry"
)

// An image's name is never taken for a template store's, and survives being printed.
func FuzzReference(f *testing.F) {
	for _, seed := range []string{"debian", "team/kit:v1", "localhost:5000/a/b:c", "s3://a/b", "oci:dir:tag"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		_, _ = parseLocation(name, "/base") // it must not panic
		ref, err := parseReference(name)
		if err != nil {
			return
		}
		if again, err := registry.ParseRef(ref.String()); err != nil || again != ref || ref.IsLocal() {
			t.Errorf("%v came back as %v, %v", ref, again, err)
		}
	})
}

// A member holds only bytes of the archive.
func FuzzArchiveBytes(f *testing.F) {
	var seed bytes.Buffer
	out := tar.NewWriter(&seed)
	for _, header := range []tar.Header{{Name: "./a", Size: 3}, {Name: "b", Typeflag: tar.TypeSymlink, Linkname: "a"}} {
		if err := out.WriteHeader(&header); err != nil {
			f.Fatal(err)
		}
		_, _ = out.Write([]byte("abc")[:header.Size]) // a buffer takes it
	}
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		a, err := indexArchive(bytes.NewReader(data), int64(len(data)))
		if err != nil {
			return
		}
		for _, name := range []string{"a", "b"} {
			if r, err := a.open(name); err == nil {
				if content, _ := io.ReadAll(r); !bytes.Contains(data, content) {
					t.Errorf("%s holds %q", name, content)
				}
			}
		}
	})
}

package envd

import (
	"cmp"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/klauspost/compress/gzip"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/sandbox"
)

// maxParts is how many files one upload may have.
const maxParts = 10_000

func transfer(w http.ResponseWriter, r *http.Request) error {
	v, name := visitOf(r.Context()), r.URL.Query().Get("path")
	v.as.User = r.URL.Query().Get("username")
	switch r.Method {
	case http.MethodGet, http.MethodHead:
		return explain(download(w, r, v, name))
	case http.MethodPost:
		return explain(upload(w, r, v, name))
	}
	return api.NotServed(r.Method + " /files")
}

func download(w http.ResponseWriter, r *http.Request, v *visit, name string) error {
	if name == "" {
		return invalidf("the request has no path")
	}
	file := &remoteFile{request: r, visit: v, path: fromHome(name)}
	defer file.close()
	h := w.Header()
	h.Set("Content-Type", cmp.Or(mime.TypeByExtension(path.Ext(name)), "application/octet-stream"))
	h.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	// A guest's page must not run as the gateway's.
	h.Set("Content-Security-Policy", "sandbox")
	h.Set("X-Content-Type-Options", "nosniff")
	if r.Header.Get("Range") == "" && r.Method == http.MethodGet {
		return v.Guest.ReadTo(r.Context(), file.path, w, sandbox.ReadOptions{Access: v.as}) // with no length, which files in /proc lack
	}
	info, err := v.Guest.Stat(r.Context(), file.path, v.as)
	if err == nil && info.Link != "" {
		info, err = v.Guest.Stat(r.Context(), cmp.Or(info.Target, path.Join(path.Dir(info.Path), info.Link)), v.as)
	}
	if err != nil {
		return err
	} else if info.Type != sandbox.TypeFile {
		return invalidf("%s is not a file", info.Path)
	}
	if strings.Contains(r.Header.Get("Range"), ",") {
		r.Header.Del("Range") // each part would be a read of its own
	}
	http.ServeContent(w, r, "", info.ModTime, io.NewSectionReader(file, 0, info.Size))
	return nil
}

// remoteFile serves one run of reads, each from where the last ended, as one stream.
type remoteFile struct {
	request *http.Request
	visit   *visit
	path    string
	stream  *io.PipeReader
}

func (f *remoteFile) ReadAt(p []byte, offset int64) (int, error) {
	if f.stream == nil {
		var w *io.PipeWriter
		f.stream, w = io.Pipe()
		go func() {
			w.CloseWithError(f.visit.Guest.ReadTo(f.request.Context(), f.path, w, sandbox.ReadOptions{Access: f.visit.as, Offset: offset}))
		}()
	}
	return io.ReadFull(f.stream, p)
}

func (f *remoteFile) close() {
	if f.stream != nil {
		_ = f.stream.Close() // it never fails
	}
}

type written struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func upload(w http.ResponseWriter, r *http.Request, v *visit, name string) error {
	opts := sandbox.WriteOptions{Access: v.as, Chown: true, DropXattrs: metadataPrefix, Xattrs: map[string]string{}}
	for header, values := range r.Header {
		if key, ok := strings.CutPrefix(strings.ToLower(header), "x-metadata-"); ok && key != "" {
			opts.Xattrs[metadataPrefix+key] = values[0]
		}
	}
	files, held := []written{}, 0
	err := eachFile(r.Header, api.Stream(w, r), name, func(name string, content io.Reader) error {
		f, err := v.Guest.WriteFrom(r.Context(), fromHome(name), requestReader{content}, opts)
		files = append(files, written{path.Base(f.Path), "file", f.Path, metadataOf(f)})
		if held += weight(f); held > maxGathered {
			return api.Errorf(http.StatusRequestEntityTooLarge, "the paths and metadata of an upload may have %d MiB: send fewer files at once", maxGathered>>20)
		}
		return err
	})
	if err != nil {
		return err
	}
	return api.Reply(w, http.StatusOK, files)
}

// requestReader blames the caller for a body that breaks off.
type requestReader struct{ io.Reader }

func (r requestReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err == io.EOF {
		return n, err
	}
	return n, api.BodyError(err)
}

// eachFile reads an upload: one file's bytes, or a form of files. If name is empty,
// each part's own is its path.
func eachFile(h http.Header, body io.Reader, name string, store func(name string, content io.Reader) error) (err error) {
	switch encoding := strings.ToLower(h.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return api.BodyError(err)
		}
	default:
		return api.Errorf(http.StatusUnsupportedMediaType, "the encoding %.40q is not known: send gzip, or none", encoding)
	}
	kind, params, _ := mime.ParseMediaType(h.Get("Content-Type")) // anything but a form is the file itself
	if !strings.HasPrefix(kind, "multipart/") {
		if name == "" {
			return invalidf("the request has no path")
		}
		return store(name, body)
	}
	form := multipart.NewReader(body, params["boundary"])
	for count := 0; ; count++ {
		part, err := form.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a form that breaks off wraps it
			return nil
		} else if err != nil {
			return api.BodyError(err)
		}
		// Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		switch target := cmp.Or(name, disposition["filename"]); {
		case count == maxParts:
			err = api.Errorf(http.StatusRequestEntityTooLarge, "an upload may have %d parts", maxParts)
		case part.FormName() != "file":
		case target == "":
			err = errNoName
		default:
			err = store(target, part)
		}
		if err != nil {
			return err
		}
	}
}

var errNoName = invalidf("neither the request nor its file has a path")

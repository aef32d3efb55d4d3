package report_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"image"
	"image/png"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/net/html"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/report"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const hostile = "</pre></details><script>alert(1)</script><img src=x onerror=\"alert(2)\"> | ``` [link](http://example.test) `"

// resultWith has text in every place that an image, a guest or a store controls.
func resultWith(text string) *builder.Result {
	change := []builder.Change{{Kind: builder.Changed, Name: text + "\n# \u202e", Old: text, New: text}}
	return &builder.Result{
		Version: builder.ResultVersion, Duration: 90 * time.Second,
		Failure:  &builder.Failure{Stage: "verify", Cause: text, Output: text + "\n" + text},
		Stages:   []builder.Stage{{Name: "warmup", Duration: 4 * time.Second, Output: text}, {Name: "pack", Duration: time.Second, Note: text}},
		Steps:    []builder.Step{{Line: 2, Instruction: text, Reason: text}},
		Config:   &snapshotfmt.Config{Provenance: snapshotfmt.Provenance{Source: text, Recipe: text, Kernel: text}},
		Size:     snapshotfmt.Stats{Total: 3 << 20, Rootfs: 2 << 20, Memory: 1 << 20},
		Memory:   []snapshotfmt.PageRun{{Kind: snapshotfmt.PageHot, Count: 256}, {Kind: snapshotfmt.PageZero, Count: 3 << 18}, {Kind: snapshotfmt.PageNew, Count: 1<<18 - 256}},
		Changes:  &builder.Difference{Settings: change, Packages: change, Files: change},
		Clones:   []builder.Clone{{Stage: "verify", Ready: 80 * time.Millisecond}, {Stage: "verify", Ready: time.Second}, {Stage: "verify", Ready: 90 * time.Millisecond}},
		Gates:    []builder.Gate{{Name: "for " + text, Detail: text}},
		Warnings: []string{text},
	}
}

func render(t *testing.T, name string, result *builder.Result) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "new directory", name)
	if err := report.Prepare(path); err != nil {
		t.Fatal(err)
	}
	if err := report.WriteFile(path, result); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(path)
	return string(data)
}

// skeleton lists a page's elements and their attributes, and gives its text.
func skeleton(t *testing.T, page string) (elements []string, text string) {
	t.Helper()
	root, err := html.Parse(strings.NewReader(page))
	if err != nil {
		t.Fatal(err)
	}
	for node := range root.Descendants() {
		if node.Type == html.TextNode {
			text += node.Data
			continue
		}
		elements = append(elements, node.Data)
		for _, a := range node.Attr {
			elements = append(elements, a.Key+"="+a.Val)
		}
	}
	return elements, text
}

func TestHostileTextStaysTextInHTML(t *testing.T) {
	page := render(t, "report.HTML", resultWith(hostile))
	got, text := skeleton(t, page)
	want, _ := skeleton(t, render(t, "report.html", resultWith("harmless")))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the text changed the page's elements:\n%s", diff)
	}
	for _, shown := range []string{hostile, `\n# \u202e`, "failed in verify", "3 GiB zero", "90 ms"} {
		if !strings.Contains(text, shown) {
			t.Errorf("the page does not show %q", shown)
		}
	}
	if slices.ContainsFunc(got, func(e string) bool {
		return e == "script" || strings.HasPrefix(e, "href=") || strings.HasPrefix(e, "src=") && !strings.HasPrefix(e, "src=data:") || strings.Contains(e, "ZgotmplZ")
	}) {
		t.Errorf("the page is not self-contained, or lost a value: %q", got)
	}
}

func TestHostileTextStaysTextInMarkdown(t *testing.T) {
	code := regexp.MustCompile("(?ms)^``````text\n.*?\n``````$|^```text\n.*?\n```$|`[^`|\n]+`")
	markup := func(text string) string {
		return code.ReplaceAllString(render(t, "report.md", resultWith(text)), "CODE")
	}
	if diff := cmp.Diff(markup("harmless"), markup(hostile)); diff != "" {
		t.Errorf("the text reaches outside its code spans:\n%s", diff)
	}
}

func TestMemoryMapShowsEachKindInItsPlace(t *testing.T) {
	_, data, _ := strings.Cut(html.UnescapeString(render(t, "report.html", resultWith("x"))), "data:image/png;base64,")
	data, _, _ = strings.Cut(data, `"`)
	decoded, err := png.Decode(base64.NewDecoder(base64.StdEncoding, strings.NewReader(data)))
	if err != nil {
		t.Fatal(err)
	}
	// 4 GiB is four pages to a pixel.
	want := slices.Concat(bytes.Repeat([]byte{4}, 64), make([]byte, 3<<16), bytes.Repeat([]byte{3}, 1<<16-64))
	if got := decoded.(*image.Paletted).Pix; !bytes.Equal(got, want) {
		t.Errorf("the map's %d pixels are not the %d expected", len(got), len(want))
	}
}

func TestJSON(t *testing.T) {
	var got struct {
		builder.Result
		RestoreNanos time.Duration
		Memory       map[string]int64
	}
	want := resultWith(hostile)
	if err := json.Unmarshal([]byte(render(t, "report.json", want)), &got); err != nil {
		t.Fatal(err)
	}
	if got.RestoreNanos != 90*time.Millisecond || got.Memory["hot"] != 1<<20 || !cmp.Equal(got.Changes, want.Changes) || !cmp.Equal(got.Failure, want.Failure) {
		t.Errorf("got %+v", got)
	}
}

func TestAFailureBeforeAnythingWasMade(t *testing.T) {
	result := &builder.Result{Failure: &builder.Failure{Stage: "inputs", Cause: "no such image"}}
	for _, name := range []string{"r.html", "r.json", "r.md"} {
		if page := render(t, name, result); !strings.Contains(page, "no such image") {
			t.Errorf("%s:\n%s", name, page)
		}
	}
	if err := report.Prepare("report.pdf"); err == nil {
		t.Error("an unknown format was accepted")
	}
}

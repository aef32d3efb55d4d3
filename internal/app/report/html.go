package report

import (
	_ "embed" // for the page
	"html/template"
	"io"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

//go:embed page.html
var pageText string

// HTML writes one page that needs no other file and runs no script.
func HTML(w io.Writer, result *builder.Result) error {
	page, err := template.New("page").Funcs(template.FuncMap{
		"line": Line, "detail": Detail, "duration": duration, "size": units.FormatSize,
	}).Parse(pageText)
	if err != nil {
		return err
	}
	memory, err := newMemoryMap(result.Memory)
	if err != nil {
		return err
	}
	return page.Execute(w, struct {
		view
		Map *memoryMap
	}{newView(result, 2000), memory})
}

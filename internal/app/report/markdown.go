package report

import (
	"fmt"
	"io"
	"strings"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Markdown writes a short summary, as GitHub shows under a job.
func Markdown(w io.Writer, result *builder.Result) error {
	v := newView(result, 30)
	var md markdown
	fmt.Fprintf(&md, "### %s: %s\n\n", code(v.Ref.String()), v.Status)
	if f := v.Failure; f != nil {
		md.block(f.Cause)
		md.block(f.Output)
	}
	var names, values []string
	for _, f := range v.Headline {
		names, values = append(names, f.Name), append(values, f.Value)
	}
	md.table(names, values)
	for _, warning := range v.Warnings {
		fmt.Fprintf(&md, "Warning: %s\n\n", code(warning))
	}

	var gates, stages, facts [][]string
	for _, g := range v.Gates {
		gates = append(gates, []string{code(g.Name), map[bool]string{true: "passed", false: "**failed**"}[g.Passed], code(g.Detail)})
	}
	md.table([]string{"Gate", "Result", "Detail"}, gates...)
	for _, s := range v.Times {
		stages = append(stages, []string{s.Name, s.Value, code(s.Note)})
	}
	md.details("Time per stage", []string{"Stage", "Time", "Note"}, stages)
	md.changes(v)
	for _, f := range v.Facts {
		facts = append(facts, []string{f.Name, code(f.Value)})
	}
	md.details("Provenance", []string{"What", "Value"}, facts)
	_, err := io.WriteString(w, md.String())
	return err
}

type markdown struct{ strings.Builder }

func (md *markdown) changes(v view) {
	if v.Changes != nil {
		fmt.Fprintf(md, "A host that has the base fetches %s.\n\n", units.FormatSize(v.Changes.Fetch))
	}
	for _, list := range v.Lists {
		var rows [][]string
		for _, c := range list.Shown {
			rows = append(rows, []string{string(c.Kind), code(c.Name), code(Detail(c))})
		}
		if list.More > 0 {
			rows = append(rows, []string{"", fmt.Sprintf("and %d more", list.More), ""})
		}
		md.details(list.Title+": "+list.Summary, []string{"Change", "Name", "Detail"}, rows)
	}
}

func (md *markdown) details(summary string, header []string, rows [][]string) {
	if len(rows) > 0 {
		fmt.Fprintf(md, "<details><summary>%s</summary>\n\n", summary)
		md.table(header, rows...)
		md.WriteString("</details>\n\n")
	}
}

func (md *markdown) table(header []string, rows ...[]string) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(md, "| %s |\n|%s\n", strings.Join(header, " | "), strings.Repeat("---|", len(header)))
	for _, row := range rows {
		fmt.Fprintf(md, "| %s |\n", strings.Join(row, " | "))
	}
	md.WriteString("\n")
}

// block fences text with more backticks than it can hold in a row.
func (md *markdown) block(text string) {
	if text == "" {
		return
	}
	fence := "```"
	for strings.Contains(text, fence) {
		fence += fence
	}
	fmt.Fprintf(md, "%stext\n%s\n%[1]s\n\n", fence, text)
}

// code returns s as a code span, in which nothing is markup or a link. A table
// is split into cells first, so a bar cannot be left to the span.
func code(s string) string {
	if s == "" {
		return ""
	}
	const most = 500
	if s = Line(s); len(s) > most {
		s = strings.ToValidUTF8(s[:most], "") + "..."
	}
	return "`" + strings.NewReplacer("`", `\x60`, "|", `\x7c`).Replace(s) + "`"
}

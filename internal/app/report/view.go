package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// view is a result as the HTML and Markdown pages lay it out.
type view struct {
	*builder.Result
	Status   string
	Headline []fact
	Facts    []fact
	Times    []bar
	Bytes    []bar
	Restores []bar
	Lists    []changeList
}

type fact struct{ Name, Value string }

// bar is a row of a bar chart.
type bar struct {
	Name, Value, Note string
	// Percent is of the chart's longest bar.
	Percent float64
}

type changeList struct {
	Title, Summary string
	Shown          []builder.Change
	More           int
}

// newView shows at most maxChanges entries of each list.
func newView(r *builder.Result, maxChanges int) view {
	v := view{Result: r, Status: status(r), Headline: headline(r), Facts: facts(r), Times: times(r), Bytes: sizes(r), Restores: restores(r)}
	if d := r.Changes; d != nil {
		for _, list := range []changeList{{Title: "Settings", Shown: d.Settings}, {Title: "Packages", Shown: d.Packages}, {Title: "Files", Shown: d.Files}} {
			if all := list.Shown; len(all) > 0 {
				list.Shown = all[:min(len(all), maxChanges)]
				list.Summary, list.More = Count(all), len(all)-len(list.Shown)
				v.Lists = append(v.Lists, list)
			}
		}
	}
	return v
}

func status(r *builder.Result) string {
	var done []string
	for _, step := range []struct {
		name string
		done bool
	}{
		{"unchanged", r.Unchanged},
		{"built", slices.ContainsFunc(r.Stages, func(s builder.Stage) bool { return s.Name == "snapshot" })},
		{"signed", r.Signed}, {"verified", r.Verified}, {"pushed", r.Push != nil},
	} {
		if step.done {
			done = append(done, step.name)
		}
	}
	if r.Failure != nil {
		return strings.TrimSuffix("failed in "+r.Failure.Stage, " in ")
	}
	return strings.Join(done, ", ")
}

func headline(r *builder.Result) []fact {
	var list []fact
	if r.Size.Total > 0 {
		list = append(list, fact{"Stored", units.FormatSize(r.Size.Total)})
		if r.Size.Inherited > 0 {
			list = append(list, fact{"New in this build", units.FormatSize(r.Size.New)})
		}
		list = append(list, fact{"Read by a cold start", units.FormatSize(r.Size.HotBytes)})
	}
	if r.Push != nil && r.Push.Linked == 0 {
		list = append(list, fact{"Uploaded", units.FormatSize(r.Push.Uploaded)})
	} else if r.Push != nil {
		list = append(list, fact{"Uploaded or linked", units.FormatSize(r.Push.Uploaded + r.Push.Linked)})
	}
	if median := r.RestoreTime(); median > 0 {
		name := "Median restore"
		if r.Config != nil && r.Config.Platform.Emulated {
			name += ", emulated"
		}
		list = append(list, fact{name, duration(median)})
	}
	return append(list, fact{"Time taken", duration(r.Duration)})
}

func facts(r *builder.Result) []fact {
	list := []fact{{"Digest", string(r.Digest)}, {"Base", r.Base.String()}}
	if r.Push != nil {
		list = append(list, fact{"Pushed to", r.Push.Ref.String()}, fact{"Build tag", r.Push.BuildTag})
	}
	if c := r.Config; c != nil {
		list = append(list,
			fact{"Built", c.Created.UTC().Format("2006-01-02 15:04:05 UTC")},
			fact{"Image", c.Provenance.Source},
			fact{"Image digest", c.Provenance.SourceDigest},
			fact{"Machine", fmt.Sprintf("%s, %d vCPU, %s of memory, %s of disk", c.Platform.Arch, c.Machine.CPUs, units.FormatSize(c.Machine.Memory), units.FormatSize(c.Machine.Disk))},
			fact{"VMM", c.Platform.VMM + " " + c.Platform.VMMVersion},
			fact{"Host CPU", c.Platform.HostCPU.Name},
			fact{"Guest kernel", c.Provenance.Kernel},
			fact{"sbxkit", c.Provenance.Tool})
	}
	return slices.DeleteFunc(list, func(f fact) bool { return f.Value == "" })
}

func times(r *builder.Result) (bars []bar) {
	for _, s := range r.Stages {
		bars = append(bars, bar{s.Name, duration(s.Duration), s.Note, float64(s.Duration)})
	}
	return scaled(bars)
}

func sizes(r *builder.Result) (bars []bar) {
	add := func(name string, size int64, note string) {
		if size > 0 {
			bars = append(bars, bar{name, units.FormatSize(size), note, float64(size)})
		}
	}
	s := r.Size
	add("root filesystem", s.Rootfs, "the image")
	add("memory", s.Memory, "pages that are not also on disk")
	add("scratch disk", s.Scratch, "what the guest wrote")
	add("project", s.Project, "")
	add("device state", s.VMState, "")
	add("unused", s.Unused, "left over in inherited packs")
	add("index", s.Index, "with the config")
	add("hashes, file list", s.Hashes+s.Inventory, "hosts never download these")
	return scaled(bars)
}

func restores(r *builder.Result) (bars []bar) {
	for _, c := range r.Clones {
		var notes []string
		if c.Recorded {
			notes = append(notes, "traced for the hot set")
		}
		if c.Check > 0 {
			notes = append(notes, "check took "+duration(c.Check))
		}
		bars = append(bars, bar{c.Stage, duration(c.Ready), strings.Join(notes, "; "), float64(c.Ready)})
	}
	return scaled(bars)
}

func scaled(bars []bar) []bar {
	longest := 1.0
	for _, b := range bars {
		longest = max(longest, b.Percent)
	}
	for i := range bars {
		bars[i].Percent *= 100 / longest
	}
	return bars
}

func duration(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Round(time.Millisecond).Milliseconds())
	case d < time.Minute:
		return fmt.Sprintf("%.1f s", d.Seconds())
	}
	return fmt.Sprintf("%d min %d s", d/time.Minute, d%time.Minute/time.Second)
}

// Count sums changes up, as "2 added, 1 removed".
func Count(changes []builder.Change) string {
	counts := map[builder.ChangeKind]int{}
	for _, c := range changes {
		counts[c.Kind]++
	}
	var parts []string
	for _, kind := range []builder.ChangeKind{builder.Added, builder.Removed, builder.Changed} {
		if counts[kind] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", counts[kind], kind))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "no change")
}

// Detail gives a change's old and new value on one line.
func Detail(c builder.Change) string {
	if c.Kind == builder.Changed {
		return Line(c.Old) + " => " + Line(c.New)
	}
	return Line(c.Old + c.New)
}

// Line returns s, in quotes and with escapes if it holds anything that could
// end a line, drive a terminal or turn the text around.
func Line(s string) string {
	if !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}

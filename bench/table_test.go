package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// row is one line of the final table.
type row struct {
	what, ours, peer, ratio string
	target                  *goal // or nil
}

// goal is the most that a row may come to.
type goal struct {
	Limit string `json:"limit"`
	Met   bool   `json:"met"`
}

var table []row

// noTarget is for a ratio that is only reported.
const noTarget = 0

// compareTimes adds ours over peer, which should be at most target.
func compareTimes(b *testing.B, what string, ours time.Duration, peerName string, peer time.Duration, target float64) {
	compare(b, what, formatTime(ours), peerName+": "+formatTime(peer), float64(ours)/float64(peer), target)
}

// compareSizes is compareTimes for bytes.
func compareSizes(b *testing.B, what string, ours int64, peerName string, peer int64, target float64) {
	compare(b, what, units.FormatSize(ours), peerName+": "+units.FormatSize(peer), float64(ours)/float64(peer), target)
}

func compare(b *testing.B, what, ours, peer string, ratio, target float64) {
	r := row{what: what, ours: ours, peer: peer, ratio: fmt.Sprintf("%.2f", ratio)}
	if target != noTarget {
		r.target = verdict(fmt.Sprintf("%.2f", target), ratio <= target)
	}
	add(b, r)
}

// bound adds a figure that has a limit but no peer.
func bound(b *testing.B, what, ours, limit string, met bool) {
	add(b, row{what: what, ours: ours, target: verdict(limit, met)})
}

// figure adds one that has neither.
func figure(b *testing.B, what, ours string) { add(b, row{what: what, ours: ours}) }

func verdict(limit string, met bool) *goal { return &goal{limit, met} }

func (g *goal) String() string {
	switch {
	case g == nil:
		return ""
	case g.Met:
		return "≤ " + g.Limit + ": met"
	}
	return "≤ " + g.Limit + ": **missed**"
}

func add(b *testing.B, r row) {
	b.ReportMetric(0, "ns/op") // the table has the figures
	fmt.Println(r)
	table = append(table, r)
}

func (r row) String() string {
	return "| " + strings.Join([]string{r.what, r.ours, r.peer, r.ratio, r.target.String()}, " | ") + " |"
}

func printTable(w io.Writer) {
	fmt.Fprint(w, "\n| What | sbxkit | Beside | Ratio | Target |\n|---|---|---|---|---|\n")
	for _, r := range table {
		fmt.Fprintln(w, r)
	}
}

func printJSON(w io.Writer) error {
	rows := []map[string]any{}
	for _, r := range table {
		rows = append(rows, map[string]any{"what": r.what, "sbxkit": r.ours, "beside": r.peer, "ratio": r.ratio, "target": r.target})
	}
	return json.NewEncoder(w).Encode(rows)
}

func missed() (rows []string) {
	for _, r := range table {
		if r.target != nil && !r.target.Met {
			rows = append(rows, r.what)
		}
	}
	return rows
}

func formatTime(d time.Duration) string {
	if d >= time.Second {
		return fmt.Sprintf("%.2f s", d.Seconds())
	}
	return fmt.Sprintf("%.1f ms", d.Seconds()*1000)
}

// medians runs the contestants in turn, rounds times, so that a slow spell of the
// machine falls on all of them. Each returns the time of the part that counts.
func medians(rounds int, contestants ...func() time.Duration) []time.Duration {
	times := make([][]time.Duration, len(contestants))
	for range rounds {
		for i, run := range contestants {
			times[i] = append(times[i], run())
		}
	}
	result := make([]time.Duration, len(times))
	for i, all := range times {
		slices.Sort(all)
		result[i] = all[len(all)/2]
	}
	return result
}

// timed returns how long do takes.
func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

package bench

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// row is one line of the final table.
type row struct{ what, ours, peer, ratio, target string }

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

func verdict(limit string, met bool) string {
	if met {
		return "≤ " + limit + ": met"
	}
	return "≤ " + limit + ": **missed**"
}

func add(b *testing.B, r row) {
	b.ReportMetric(0, "ns/op") // the table has the figures
	fmt.Println(r)
	table = append(table, r)
}

func (r row) String() string {
	return "| " + strings.Join([]string{r.what, r.ours, r.peer, r.ratio, r.target}, " | ") + " |"
}

func printTable(w io.Writer) {
	fmt.Fprintf(w, "\n%s\n%s\n", row{"What", "sbxkit", "Beside", "Ratio", "Target"}, row{"---", "---", "---", "---", "---"})
	for _, r := range table {
		fmt.Fprintln(w, r)
	}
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

package launch

import "github.com/sbxkit/sbxkit/vmm"

// Extend appends r, which starts no earlier than the last of ranges, or joins it to that one.
func Extend(ranges []vmm.Range, r vmm.Range) []vmm.Range {
	if n := len(ranges) - 1; n >= 0 && r.Offset <= ranges[n].End() {
		ranges[n].Length = max(ranges[n].End(), r.End()) - ranges[n].Offset
		return ranges
	}
	return append(ranges, r)
}

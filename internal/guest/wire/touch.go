package wire

// MaxTouch is the most ranges in one Touch.
const MaxTouch = maxListLength

// Touch has the guest read a byte of each of these pages, so that its host maps them.
type Touch struct {
	// Offsets and Lengths are in the guest's RAM, counted without its gaps, as in a memory file.
	Offsets, Lengths []int64
}

func (t *Touch) fields(c *codec) {
	list(c, &t.Offsets, number)
	list(c, &t.Lengths, number)
}

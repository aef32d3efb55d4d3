package ext4

import "math/bits"

// hashHalfMD4 is the number of the directory hash that hashName computes.
const hashHalfMD4 = 1

// hashName is ext4's "half MD4" of a name, with unsigned characters and the
// default seed: a random one would make the output differ from run to run.
func hashName(name string) uint32 {
	state := [4]uint32{0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476}
	for ; name != ""; name = name[min(len(name), 32):] {
		pad := uint32(len(name)) * 0x01010101
		words := [8]uint32{pad, pad, pad, pad, pad, pad, pad, pad}
		for i := range min(len(name), 32) {
			words[i/4] = words[i/4]<<8 | uint32(name[i])
		}
		halfMD4(&state, &words)
	}
	// The lowest bit marks collisions, and the highest value the end of a listing.
	return min(state[1]&^1, 0xfffffffc)
}

var md4Rounds = [3]struct {
	constant uint32
	order    [8]int
	shifts   [4]int
}{
	{0, [8]int{0, 1, 2, 3, 4, 5, 6, 7}, [4]int{3, 7, 11, 19}},
	{0x5a827999, [8]int{1, 3, 5, 7, 0, 2, 4, 6}, [4]int{3, 5, 9, 13}},
	{0x6ed9eba1, [8]int{3, 7, 2, 6, 1, 5, 0, 4}, [4]int{3, 9, 11, 15}},
}

func halfMD4(state *[4]uint32, words *[8]uint32) {
	a, b, c, d := state[0], state[1], state[2], state[3]
	for r := range md4Rounds {
		round := &md4Rounds[r]
		for step, word := range round.order {
			mixed := [3]uint32{b&c | ^b&d, b&c | b&d | c&d, b ^ c ^ d}[r]
			a, b, c, d = d, bits.RotateLeft32(a+mixed+words[word]+round.constant, round.shifts[step%4]), b, c
		}
	}
	state[0] += a
	state[1] += b
	state[2] += c
	state[3] += d
}

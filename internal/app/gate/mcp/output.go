package mcp

import (
	"fmt"
	"strings"
)

// keptHead and keptTail are how much of one stream a client is shown.
const keptHead, keptTail = 8 << 10, 16 << 10

// output keeps the start and the end of what is written to it.
type output struct {
	head, tail []byte
	total      int64
}

func (o *output) Write(p []byte) (int, error) {
	o.total += int64(len(p))
	n := min(len(p), keptHead-len(o.head))
	o.head, o.tail = append(o.head, p[:n]...), append(o.tail, p[n:]...)
	o.tail = o.tail[max(0, len(o.tail)-keptTail):]
	return len(p), nil
}

func (o *output) String() string {
	note := ""
	if cut := o.total - int64(len(o.head)+len(o.tail)); cut > 0 {
		note = fmt.Sprintf("\n[... %d of %d bytes were cut here: send the output to a file, and read that in parts ...]\n", cut, o.total)
	}
	return strings.ToValidUTF8(string(o.head)+note+string(o.tail), "\uFFFD")
}

package guest

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The real-time signals, as glibc and Docker number them.
const firstRealTime, lastSignal = 34, 64

// ParseSignal reads a signal as kill and STOPSIGNAL take it: SIGTERM, term, 15 or RTMIN+3.
func ParseSignal(text string) (syscall.Signal, error) {
	name := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(text)), "SIG")
	if signal := unix.SignalNum("SIG" + name); signal != 0 {
		return signal, nil
	}
	base := 0
	if rest, ok := strings.CutPrefix(name, "RTMIN"); ok {
		base, name = firstRealTime, cmp.Or(rest, "0")
	} else if rest, ok := strings.CutPrefix(name, "RTMAX"); ok {
		base, name = lastSignal, cmp.Or(rest, "0")
	}
	n, err := strconv.Atoi(name)
	if err != nil || base+n < 1 || base+n > lastSignal {
		return 0, fmt.Errorf("%.40q is not a signal: write a name like TERM or RTMIN+3, or a number from 1 to %d", text, lastSignal)
	}
	return syscall.Signal(base + n), nil
}

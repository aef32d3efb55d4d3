package machine

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Expend has the host's kernel kill this VMM, when memory runs out, before the
// process that owns it; and with first, before other VMMs too. It needs no
// privilege, since the score never falls below the one that the VMM inherited.
func (m *Machine) Expend(first bool) {
	const most = 1000
	score := most
	if !first {
		text, _ := os.ReadFile("/proc/self/oom_score_adj")
		own, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		score = (max(own, 0) + most) / 2
	}
	if m.Err() == nil {
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", m.process.PID), []byte(strconv.Itoa(score)), 0) // it may have just ended
	}
}

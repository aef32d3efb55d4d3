package bench

import (
	"os/exec"
	"strings"
	"testing"
	"time"
)

// BenchmarkInterpreter times a new sandbox's first cell beside what the warm kernel spares it.
func BenchmarkInterpreter(b *testing.B) {
	const name, code = "code-interpreter-v1", "import pandas as pd; print(pd.DataFrame(dict(a=[40, 2])).a.sum())"
	ref := build(b, name+":latest", "../templates/"+name, "--from", run(b, exec.Command("../scripts/interpreter-image")))
	gate := openDoor(b, ref)
	var inside *door
	var kill func()
	settle := func() {
		for gate.metric(`sbxgate_pool_idle{template="`+ref+`"}`) < 1 {
			time.Sleep(20 * time.Millisecond)
		}
	}
	times := medians(3, func() time.Duration {
		settle()
		var answer strings.Builder
		took := timed(func() {
			inside, kill = gate.create(name)
			inside.header.Set("E2b-Sandbox-Port", "49999")
			inside.send("POST", gate.url+"/execute", "application/json", strings.NewReader(`{"code": "`+code+`"}`), &answer)
		})
		if !strings.Contains(answer.String(), `"42\n"`) {
			b.Fatalf("the kernel answered %s", &answer)
		}
		return took
	}, func() time.Duration {
		defer kill()
		settle()
		id := run(b, tool(benchHome, "sbxpull", "ps", "-q", "--filter", "label=sbxgate.tenant"))
		return timed(func() { run(b, tool(benchHome, "sbxpull", "exec", id, "--", "python3", "-c", code)) })
	})
	compareTimes(b, "Create from a pool to the first `run_code` result that uses pandas", times[0], "starting Python and importing it", times[1], 0.2)
}

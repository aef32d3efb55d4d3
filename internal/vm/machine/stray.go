package machine

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// KillStrays ends every VMM that works in or below dir, which no one owns any more.
// One is left if its launcher was killed between starting it and tying it to its
// lifeline: it has run no guest, and nothing records its id.
func KillStrays(dir string) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return
	}
	links, _ := filepath.Glob("/proc/[0-9]*/cwd")
	for _, link := range links {
		if cwd, _ := os.Readlink(link); !strings.HasPrefix(cwd+"/", dir+"/") {
			continue
		}
		// Someone's shell may be there too.
		name, _ := os.ReadFile(filepath.Dir(link) + "/comm")
		if strings.HasPrefix(string(name), "qemu-system") || strings.HasPrefix(string(name), "firecracker") {
			if pid, err := strconv.Atoi(filepath.Base(filepath.Dir(link))); err == nil {
				_ = syscall.Kill(pid, syscall.SIGKILL) // it may have just ended
			}
		}
	}
}

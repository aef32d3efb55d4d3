// Package stray ends a VMM whose launcher was killed in the moment between
// starting it and tying it to its lifeline. Such a VMM has run no guest, and
// nothing records its id.
package stray

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// Kill ends every VMM that works in or below dir, which no one owns any more.
func Kill(dir string) {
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

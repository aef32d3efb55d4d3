package launch

import (
	"os"
	"path/filepath"
	"strconv"
)

const pidFile = "vmm.pid"

// RecordPID leaves the VMM's process id in its directory, for Connect, which may
// run in another process.
func RecordPID(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, pidFile), []byte(strconv.Itoa(pid)), 0o600)
}

// PID returns what RecordPID left.
func PID(dir string) (int, error) {
	text, err := os.ReadFile(filepath.Join(dir, pidFile))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(text))
}

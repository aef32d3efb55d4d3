package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/account"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// defaultPath is Docker's, for images that set none.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// command is an Exec resolved against the image.
type command struct {
	path, dir string
	env       []string
	account   wire.Account
}

func resolveCommand(e *wire.Exec) (cmd command, err error) {
	if len(e.Argv) == 0 || e.Argv[0] == "" {
		return cmd, wire.Invalidf("no command was given")
	}
	if cmd.account, err = account.Find(e.User); err != nil {
		return cmd, err
	}
	hostname, _ := os.Hostname() // empty at worst
	defaults := []string{"PATH=" + defaultPath, "HOME=" + cmd.account.Home, "HOSTNAME=" + hostname}
	if e.Terminal {
		defaults = append(defaults, "TERM=xterm")
	}
	cmd.env = lastValues(append(defaults, e.Env...))

	cmd.dir = filepath.Join("/", e.Dir)
	if err := cmd.ensureDir(!e.ExistingDir); err != nil {
		return cmd, err
	}
	cmd.path, err = findProgram(e.Argv[0], strings.TrimPrefix(cmd.env[0], "PATH="), cmd.dir)
	return cmd, err
}

// ensureDir makes a missing working directory, as Docker does, if it may. Its
// errors carry no errno, which would pass for a missing program.
func (cmd command) ensureDir(create bool) error {
	info, err := os.Stat(cmd.dir)
	if errors.Is(err, fs.ErrNotExist) && create {
		if err := errors.Join(os.MkdirAll(cmd.dir, 0o755), os.Chown(cmd.dir, int(cmd.account.UID), int(cmd.account.GID))); err != nil {
			return fmt.Errorf("making the working directory: %s", err.Error())
		}
		return nil
	}
	if err != nil {
		return wire.Invalidf("the working directory %s: %s", cmd.dir, errors.Unwrap(err).Error())
	}
	if !info.IsDir() {
		return wire.Invalidf("the working directory %s is not a directory", cmd.dir)
	}
	return nil
}

// lastValues keeps each key where it first stands, with its last value.
func lastValues(env []string) (merged []string) {
	place := map[string]int{}
	for _, pair := range env {
		key, _, _ := strings.Cut(pair, "=")
		if i, ok := place[key]; ok {
			merged[i] = pair
		} else {
			place[key], merged = len(merged), append(merged, pair)
		}
	}
	return merged
}

func findProgram(name, searchPath, dir string) (string, error) {
	within := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return dir + "/" + path
	}
	if strings.Contains(name, "/") {
		_, err := os.Stat(within(name))
		if errors.Is(err, fs.ErrNotExist) && name == "/bin/sh" {
			return "", fmt.Errorf(`the image has no shell, so write the command as a list, like ["/app", "--flag"]: /bin/sh: %w`, unix.ENOENT)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", name, errors.Unwrap(err))
		}
		return name, nil
	}
	for _, entry := range filepath.SplitList(searchPath) {
		path := within(filepath.Join(entry, name))
		if info, err := os.Stat(path); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not in the guest's PATH (%s): %w", name, searchPath, unix.ENOENT)
}

// explain adds the likely cause to the kernel's refusal to run a file that exists.
func (cmd command) explain(err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("running %s: its interpreter or loader is missing (a script with CRLF line ends, or a program for another C library): %w", cmd.path, err)
	case errors.Is(err, unix.EINVAL):
		return wire.Invalidf("running %s: an argument or a variable has a NUL byte in it: %w", cmd.path, err)
	case errors.Is(err, unix.ENOEXEC):
		return fmt.Errorf("running %s: it has no #! line, or is for another architecture: %w", cmd.path, err)
	}
	return fmt.Errorf("running %s in %s as user %d: %w", cmd.path, cmd.dir, cmd.account.UID, err)
}

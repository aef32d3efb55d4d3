package secret

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const commandTimeout = time.Minute

var errTooLarge = errors.New("the value is larger than 512 KiB")

// Fetch returns the secret's current value, byte for byte.
func (s Spec) Fetch(ctx context.Context) (value []byte, err error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	if s.Command != "" {
		value, err = s.run(ctx)
	} else {
		value, err = s.read()
	}
	if err != nil {
		return nil, fmt.Errorf("secret %s: %w", s.ID, err)
	}
	return value, nil
}

func (s Spec) read() ([]byte, error) {
	switch {
	case s.Env != "":
		value, ok := os.LookupEnv(s.Env)
		if !ok {
			// Not quoted: env=$TOKEN is a common slip, and puts the value here.
			return nil, errors.New("the variable that env= names is not set: export it, and write its name without a $")
		}
		return readLimited(strings.NewReader(value))
	case s.File != "":
		f, err := os.Open(expandHome(s.File))
		if err != nil {
			return nil, err
		}
		defer f.Close()
		return readLimited(f)
	}
	return s.Value, nil
}

func readLimited(r io.Reader) ([]byte, error) {
	value, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err == nil && len(value) > MaxSize {
		return nil, errTooLarge
	}
	return value, err
}

// run drops the command's standard error, where `set -x` would put the value.
func (s Spec) run(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, commandTimeout, fmt.Errorf("its command did not end within %s", commandTimeout))
	defer cancel()
	argv := s.argv()
	out := &limitedBuffer{}
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdout = s.Dir, s.Environ, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	// A credential helper may leave an agent behind that holds the pipe.
	cmd.WaitDelay = time.Second
	err := cmd.Run()
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case out.overflowed:
		return nil, errTooLarge
	case cmd.ProcessState.ExitCode() == 127:
		return nil, errors.New("its command was not found: check cmd= and PATH")
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return nil, fmt.Errorf("running its command: %w (run it yourself to see why: its output is never logged)", err)
	case len(out.data) == 0:
		return nil, errors.New("its command printed nothing")
	}
	return out.data, nil
}

// argv runs a path to a file as it is, whatever characters it holds, and
// anything else as a shell command.
func (s Spec) argv() []string {
	if path := expandHome(s.Command); strings.Contains(path, "/") {
		if !filepath.IsAbs(path) && s.Dir != "" {
			path = filepath.Join(s.Dir, path)
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return []string{"/bin/sh", "-c", `exec "$0"`, path}
		}
	}
	return []string{"/bin/sh", "-c", s.Command}
}

type limitedBuffer struct {
	data       []byte
	overflowed bool
}

func (b *limitedBuffer) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > MaxSize {
		b.overflowed = true
		return 0, errTooLarge
	}
	b.data = append(b.data, p...)
	return len(p), nil
}

package gitsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/moby/buildkit/util/gitutil"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/printable"
)

// repository is a bare one of our own, whose remote "relay" leads to the real one.
type repository struct {
	dir   string
	relay *relay
}

func (c *Client) open(ctx context.Context, remote *gitutil.GitURL, s *Source) (*repository, error) {
	if _, err := exec.LookPath("git"); err != nil {
		return nil, errors.New("ADD of a Git repository needs git on this machine: install it")
	}
	dir, err := os.MkdirTemp(c.TempDir, "")
	if err != nil {
		return nil, err
	}
	relay, err := c.startRelay(ctx, remote, c.authorization(remote, s))
	if err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	return &repository{dir, relay}, nil
}

func (r *repository) close() {
	r.relay.close()
	_ = os.RemoveAll(r.dir) // else it goes with TempDir
}

// command takes no setting from this machine or its user.
func (r *repository) command(ctx context.Context, args ...string) (*exec.Cmd, *printable.Tail) {
	cmd, stderr := exec.CommandContext(ctx, "git", args...), new(printable.Tail)
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = r.dir, stderr, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	settings := [][2]string{
		{"remote.relay.url", r.relay.url}, {"http.extraHeader", tokenHeader + ": " + r.relay.token},
		{"http.followRedirects", "false"}, {"tar.umask", "022"}, {"maintenance.auto", "false"}, {"gc.auto", "0"},
	}
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "LC_ALL=C", "GIT_DIR=.", "GIT_CONFIG_NOSYSTEM=1", "GIT_TERMINAL_PROMPT=0",
		"GIT_ALLOW_PROTOCOL=http:git", "GIT_LITERAL_PATHSPECS=1", fmt.Sprint("GIT_CONFIG_COUNT=", len(settings)),
	}
	for i, setting := range settings {
		cmd.Env = append(cmd.Env, fmt.Sprintf("GIT_CONFIG_KEY_%d=%s", i, setting[0]), fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s", i, setting[1]))
	}
	return cmd, stderr
}

// git returns what a command prints.
func (r *repository) git(ctx context.Context, args ...string) (string, error) {
	var out shortOutput
	cmd, stderr := r.command(ctx, args...)
	cmd.Stdout = &out
	if err := cmd.Run(); err != nil {
		return "", r.explain(ctx, args[0], stderr, err)
	}
	return out.text.String(), nil
}

// explain prefers the relay's reason, since git sees only a connection that ended.
func (r *repository) explain(ctx context.Context, command string, stderr *printable.Tail, err error) error {
	said := strings.ReplaceAll(strings.TrimSpace(stderr.Lines(4)), r.relay.url, address(r.relay.remote))
	return cmp.Or(context.Cause(ctx), r.relay.failure(), refusedf("git %s: %s", command, cmp.Or(said, err.Error())))
}

// fetch gets one commit, and its history only from a server that knows no other way.
func (r *repository) fetch(ctx context.Context, c Commit) error {
	format := "sha1"
	if len(c.hash) > 40 {
		format = "sha256"
	}
	if _, err := r.git(ctx, "init", "--quiet", "--bare", "--template=", "--object-format="+format); err != nil {
		return err
	}
	one, all := c.hash, []string{"+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"}
	if c.ref != "" {
		one = "+" + c.ref + ":" + c.ref
		all = []string{one}
	}
	fetch := []string{"fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "relay"}
	_, err := r.git(ctx, append(fetch, "--depth=1", one)...)
	if err != nil && r.relay.failure() == nil {
		_, err = r.git(ctx, append(fetch, all...)...)
	}
	if err != nil {
		return err
	}
	if _, err := r.git(ctx, "cat-file", "-e", c.hash+"^{commit}"); err != nil {
		return cmp.Or(context.Cause(ctx), refusedf("it has no commit %s: name one that it has, or if a branch has just moved, build again", c.hash))
	}
	return nil
}

// shortOutput bounds what a remote can make us hold.
type shortOutput struct{ text strings.Builder }

func (o *shortOutput) Write(p []byte) (int, error) {
	if o.text.Len()+len(p) > 16<<20 {
		return 0, errors.New("its answer is over the limit of 16 MiB")
	}
	return o.text.Write(p)
}

func refusedf(format string, args ...any) error {
	return errkind.Mark(fmt.Errorf(format, args...), ErrRefused)
}

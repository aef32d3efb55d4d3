// Package vmmtest runs one suite, with a real guest, against any driver.
package vmmtest

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/vmm"
)

// patience is how long any one step may take, in nested emulation on a busy machine.
const patience = 4 * time.Minute

// Guest is a launched VMM, ended when its test does.
type Guest struct {
	vmm.VM
	Spec vmm.Spec
	PID  int

	t        testing.TB
	driver   vmm.Driver
	launched time.Time
	lifeline *os.File
	output   bytes.Buffer
	ended    chan struct{}
	channel  io.ReadWriteCloser
	replies  *bufio.Reader
}

// AwkwardDir returns a directory whose name is too long for a socket address,
// and would be syntax in a VMM's options.
func AwkwardDir(t testing.TB) string {
	dir := filepath.Join(t.TempDir(), `a, b=c "d" `+strings.Repeat("x", 110))
	fatal.If(t, os.Mkdir(dir, 0o700))
	return dir
}

// Launch starts a VMM for spec, to which it gives an ID, and a Dir if it has none.
func Launch(t testing.TB, driver vmm.Driver, spec vmm.Spec) *Guest {
	t.Helper()
	spec.ID = rand.Text()
	if spec.Dir == "" {
		spec.Dir = AwkwardDir(t)
	}
	g := &Guest{Spec: spec, t: t, driver: driver, ended: make(chan struct{})}
	var files vmm.Files
	output, outputEnd, err := os.Pipe()
	fatal.If(t, err)
	files.Output = outputEnd
	defer files.Output.Close()
	files.Lifeline, g.lifeline, err = os.Pipe()
	fatal.If(t, err)
	defer files.Lifeline.Close()
	go func() {
		defer close(g.ended)
		defer output.Close()
		_, _ = g.output.ReadFrom(output)
	}()
	t.Cleanup(func() {
		if output := g.Stop(); t.Failed() {
			t.Logf("the VMM's output:\n%s", output)
		}
	})
	g.launched = time.Now()
	g.PID, err = driver.Launch(spec, files)
	fatal.If(t, err)
	return g
}

// Connect runs the guest and opens its channel.
func (g *Guest) Connect() (err error) {
	ctx, cancel := context.WithTimeout(g.t.Context(), patience)
	defer cancel()
	if g.VM, err = g.driver.Connect(ctx, g.Spec); err != nil {
		return err
	}
	if g.channel, err = g.Dial(ctx); err != nil {
		return err
	}
	g.replies = bufio.NewReader(g.channel)
	return nil
}

// Start is Launch and Connect.
func Start(t testing.TB, driver vmm.Driver, spec vmm.Spec) *Guest {
	t.Helper()
	g := Launch(t, driver, spec)
	fatal.If(t, g.Connect())
	return g
}

// Send makes a request of the guest in testdata/init.
func (g *Guest) Send(request string) {
	g.t.Helper()
	_, err := fmt.Fprintln(g.channel, request)
	fatal.If(g.t, err)
}

// Ask makes a request and returns the reply.
func (g *Guest) Ask(request string) string {
	g.t.Helper()
	defer time.AfterFunc(patience, func() { g.channel.Close() }).Stop()
	g.Send(request)
	line, err := g.replies.ReadString('\n')
	fatal.If(g.t, err)
	reply, err := strconv.Unquote(strings.TrimSpace(line))
	fatal.If(g.t, err)
	return reply
}

// Expect fails the test unless request gets the reply want.
func (g *Guest) Expect(request, want string) {
	g.t.Helper()
	if got := g.Ask(request); got != want {
		g.t.Fatalf("%s: got %q, want %q", request, got, want)
	}
}

// Wait returns the VMM's output once it has ended.
func (g *Guest) Wait() string {
	g.t.Helper()
	select {
	case <-g.ended:
	case <-time.After(patience):
		g.t.Fatal("the VMM did not end")
	}
	return g.output.String()
}

// Stop closes the lifeline, releases the VM and returns its output.
func (g *Guest) Stop() string {
	g.t.Helper()
	g.lifeline.Close()
	output := g.Wait()
	if g.VM != nil {
		g.Close()
	}
	fatal.If(g.t, g.driver.Release(g.Spec))
	return output
}

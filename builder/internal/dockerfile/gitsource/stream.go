package gitsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/buildkit/util/gitutil"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sbxkit/sbxkit/internal/base/printable"
)

// serveStreams speaks git:// to git, and that or SSH to the remote. After their
// first request the two are alike.
func (r *relay) serveStreams(ctx context.Context, listener net.Listener) {
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			defer context.AfterFunc(ctx, func() { _ = near.Close() })()
			if !strings.HasPrefix(readPacket(near), "git-upload-pack /"+r.token+"\x00") {
				return
			}
			if err := r.connect(ctx, near); err != nil {
				r.fail(err)
			}
		}()
	}
}

// readPacket reads one line of git's protocol, or returns nothing.
func readPacket(r io.Reader) string {
	size, _ := io.ReadAll(io.LimitReader(r, 4))
	n, _ := strconv.ParseUint(string(size), 16, 16)
	packet, _ := io.ReadAll(io.LimitReader(r, int64(n)-4))
	return string(packet)
}

func (r *relay) connect(ctx context.Context, near net.Conn) error {
	ports := map[string]string{gitutil.SSHProtocol: "22", gitutil.GitProtocol: "9418"}
	server := net.JoinHostPort(hostname(r.remote), cmp.Or((&url.URL{Host: r.remote.Host}).Port(), ports[r.remote.Scheme]))
	if r.remote.Scheme == gitutil.SSHProtocol && r.Agent == nil {
		return refusedf("an SSH address needs a key: pass --ssh default, or --ssh default=KEYFILE")
	}
	far, err := r.Dial(ctx, server)
	if err != nil {
		return err
	}
	defer far.Close()
	defer context.AfterFunc(ctx, func() { _ = far.Close() })()
	if r.remote.Scheme == gitutil.SSHProtocol {
		return r.overSSH(near, far, server)
	}
	request := "git-upload-pack " + r.remote.Path + "\x00host=" + r.remote.Host + "\x00\x00version=2\x00"
	if _, err := fmt.Fprintf(far, "%04x%s", len(request)+4, request); err != nil {
		return err
	}
	go send(far, near)
	_, _ = io.Copy(near, far) // git reports a stream that ends early
	return nil
}

func send(far io.WriteCloser, near io.Reader) {
	_, _ = io.Copy(far, near) // as above
	_ = far.Close()
}

func sshUser(remote *gitutil.GitURL) string { return cmp.Or(remote.User.Username(), "git") }

func (r *relay) overSSH(near, far net.Conn, server string) error {
	config := &ssh.ClientConfig{User: sshUser(r.remote), Auth: []ssh.AuthMethod{ssh.PublicKeysCallback(r.Agent.Signers)}, HostKeyCallback: r.checkHostKey}
	conn, channels, requests, err := ssh.NewClientConn(far, server, config)
	if err != nil {
		return refusedf("%w: check the address, and the keys that --ssh gives", err)
	}
	session, err := ssh.NewClient(conn, channels, requests).NewSession()
	if err != nil {
		return err
	}
	var stderr printable.Tail
	session.Stdout, session.Stderr = near, &stderr
	stdin, err := session.StdinPipe()
	if err != nil {
		return err
	}
	_ = session.Setenv("GIT_PROTOCOL", "version=2") // git takes an older one too
	dir := r.remote.Path
	if strings.HasPrefix(dir, "/~") {
		dir = dir[1:]
	}
	if err := session.Start("git-upload-pack '" + strings.ReplaceAll(dir, "'", `'\''`) + "'"); err != nil {
		return err
	}
	go send(stdin, near)
	if session.Wait() != nil && stderr.String() != "" && !strings.Contains(stderr.String(), "not our ref") {
		return refusedf("the server said: %s", stderr.Lines(4))
	}
	return nil
}

// checkHostKey refuses a key that contradicts the user's known_hosts. As in
// Docker, a server that is not listed there is believed.
func (c *Client) checkHostKey(server string, _ net.Addr, key ssh.PublicKey) error {
	home, _ := os.UserHomeDir()
	if check, err := knownhosts.New(filepath.Join(home, ".ssh", "known_hosts")); err == nil {
		err = check(server, &net.TCPAddr{}, key)
		unlisted, ok := errors.AsType[*knownhosts.KeyError](err)
		if !ok {
			return err
		}
		for _, known := range unlisted.Want {
			if known.Key.Type() == key.Type() {
				return fmt.Errorf("the key of %s is not the one in %s:%d", server, known.Filename, known.Line)
			}
		}
	}
	c.Warn("warning: the key of %s is not in known_hosts, and was taken on trust: %s", server, ssh.FingerprintSHA256(key))
	return nil
}

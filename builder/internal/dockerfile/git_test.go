package dockerfile

import (
	"bufio"
	"crypto/ed25519"
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
)

// gitProject has the repositories app.git and, as its submodule, lib.git in a directory of their own.
type gitProject struct {
	*project
	root string
}

func newGitProject(t *testing.T) gitProject {
	g := gitProject{newProject(t, nil), t.TempDir()}
	g.sh(`git init -qb main lib.git; cd lib.git; echo -n L > l; git add .; git commit -qm lib
		git init -qb main ../app.git; cd ../app.git; mkdir docs; echo -n 1 > docs/v; echo -n R > run; chmod +x run; ln -s run link
		echo -n 'run export-ignore' > .gitattributes
		git -c protocol.file.allow=always submodule add -q ../lib.git lib; git add .; git commit -qm one; git tag -am one v1
		echo -n 2 > docs/v; git commit -qam two
		git init -qb main --object-format=sha256 ../new.git; cd ../new.git; echo -n N > n; git add .; git commit -qm new`)
	return g
}

func (g gitProject) sh(script string) string {
	g.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = g.root
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "GIT_AUTHOR_NAME=a", "GIT_COMMITTER_NAME=a", "EMAIL=a@example.test"}
	out, err := cmd.CombinedOutput()
	if err != nil {
		g.Fatalf("%v: %s", err, out)
	}
	return strings.TrimSpace(string(out))
}

// allow opens a server's port to the build, and returns its address there.
func (g gitProject) allow(listener net.Listener) string {
	host := fmt.Sprint(egress.HostName, ":", listener.Addr().(*net.TCPAddr).Port)
	g.opts.Network.Policy.Allow = append(g.opts.Network.Policy.Allow, host)
	return host
}

func (g gitProject) add(arguments string) { g.write("Dockerfile", "FROM base\nADD "+arguments+" /tmp") }

// serve calls handle for each connection to a new port.
func (g gitProject) serve(handle func(*net.TCPConn)) (host string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	g.must(err)
	g.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return g.allow(listener)
}

func TestAddGitOverHTTP(t *testing.T) {
	t.Parallel()
	g := newGitProject(t)
	var requests atomic.Int32
	backend := &cgi.Handler{Path: testimage.Tool(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + g.root, "GIT_HTTP_EXPORT_ALL=1"}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		_, token, _ := r.BasicAuth()
		if rest, moved := strings.CutPrefix(r.RequestURI, "/old"); moved {
			http.Redirect(w, r, rest, http.StatusMovedPermanently)
		} else if r.URL.Path, moved = strings.CutPrefix(r.URL.Path, "/private"); moved && token != "made-up-token" {
			w.WriteHeader(http.StatusUnauthorized)
		} else {
			backend.ServeHTTP(w, r)
		}
	}))
	defer server.Close()
	site := "http://" + g.allow(server.Listener)
	app, first := site+"/app.git", g.sh("git -C app.git rev-parse v1^{}")

	g.add("--exclude=.git* " + app)
	g.equal("files", g.build().files, tree{
		"tmp/docs": dir, "tmp/docs/v": file + "2", "tmp/run": "755 0:0 R", "tmp/link": "-> run", "tmp/lib": dir, "tmp/lib/l": file + "L"})
	g.equal("an unchanged branch", g.build().reasons(), []string{"cached"})
	g.sh("cd app.git; echo -n 3 > docs/v; git commit -qam three")
	g.equal("a new commit", g.build().reasons(), []string{"file docs/v changed"})

	one := tree{"tmp/v": file + "1"}
	for arguments, want := range map[string]tree{
		app + "#v1:docs": one, "--checksum=" + first[:7] + " " + app + "?tag=v1&subdir=docs": one,
		site + "/old/app.git#refs/tags/v1:docs": one,
		"--chown=app " + app + "#main:docs":     {"tmp/v": "644 1000:1001 3"},
		app + "?submodules=false&subdir=lib":    {},
		site + "/new.git":                       {"tmp/n": file + "N"},
		"--exclude=[.lr]* " + app + "#" + first: {"tmp/docs": dir, "tmp/docs/v": file + "1"},
	} {
		g.add(arguments)
		g.equal(arguments, g.build().files, want)
	}
	g.add(app + "#" + first)
	requests.Store(0)
	g.build()
	g.equal("requests for a commit that is cached", requests.Load(), int32(0))

	for arguments, want := range map[string]string{
		app + "#nope":                          "no branch or tag nope",
		app + "#" + strings.Repeat("1", 40):    "has no commit 111",
		app + "#main:run":                      "has no directory run",
		"--checksum=" + first + " " + app:      "not the one that the checksum gives",
		site + "/missing.git":                  site + "/missing.git/' not found",
		site + "/private/app.git":              "id=GIT_AUTH_TOKEN",
		"http://" + egress.HostName + "/a.git": "needs an entry",
	} {
		g.add(arguments)
		g.refused(ErrInvalid, "Dockerfile:2: ", want)
	}

	g.opts.Secrets = map[string][]byte{"GIT_AUTH_TOKEN": []byte("made-up-token")}
	g.add("--keep-git-dir " + site + "/private/app.git#v1")
	for name, description := range g.build().files {
		path := filepath.Join(g.root, name)
		g.must(os.MkdirAll(filepath.Dir(path), 0o755))
		if target, link := strings.CutPrefix(description, "-> "); link {
			g.must(os.Symlink(target, path))
		} else if description == dir {
			g.must(os.MkdirAll(path, 0o755))
		} else {
			g.must(os.WriteFile(path, []byte(description[len(file):]), map[bool]os.FileMode{true: 0o755, false: 0o644}[description[0] == '7']))
		}
	}
	g.equal("what git makes of the files", g.sh("cd tmp; git status --short; git describe; git remote get-url origin"), "v1\n"+site+"/private/app.git")
}

func TestAddGitOverItsOwnProtocol(t *testing.T) {
	t.Parallel()
	g := newGitProject(t)
	host := g.serve(func(conn *net.TCPConn) {
		socket, _ := conn.File()
		defer socket.Close()
		daemon := exec.Command("git", "daemon", "--inetd", "--export-all", "--log-destination=none", "--base-path="+g.root)
		daemon.Stdin, daemon.Stdout = socket, socket
		_ = daemon.Run() // the build reports a failure
	})
	g.add("git://" + host + "/app.git#v1:lib")
	g.equal("files", g.build().files, tree{"tmp/l": file + "L"})
}

func TestAddGitOverSSH(t *testing.T) {
	g := newGitProject(t)
	t.Setenv("HOME", g.dir)
	_, userKey, _ := ed25519.GenerateKey(nil)
	_, serverKey, _ := ed25519.GenerateKey(nil)
	user, _ := ssh.NewSignerFromKey(userKey)
	server, _ := ssh.NewSignerFromKey(serverKey)
	config := &ssh.ServerConfig{PublicKeyCallback: func(_ ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
		if ssh.FingerprintSHA256(key) != ssh.FingerprintSHA256(user.PublicKey()) {
			return nil, os.ErrPermission
		}
		return &ssh.Permissions{}, nil
	}}
	config.AddHostKey(server)
	host := g.serve(func(conn *net.TCPConn) {
		_, channels, _, err := ssh.NewServerConn(conn, config)
		if err != nil {
			return
		}
		channel, requests, _ := (<-channels).Accept()
		for request := range requests {
			if _ = request.Reply(request.Type == "exec", nil); request.Type == "exec" {
				cmd := exec.Command("sh", "-c", string(request.Payload[4:]))
				stdin, _ := cmd.StdinPipe()
				go func() { _, _ = bufio.NewReader(channel).WriteTo(stdin); stdin.Close() }()
				cmd.Stdout, cmd.Stderr = channel, channel.Stderr()
				_, _ = cmd.Run(), channel.Close() // the build reports a failure
			}
		}
	})
	g.add("ssh://git@" + host + g.root + "/app.git#main:lib")
	g.refused(ErrInvalid, "pass --ssh default")
	keys := agent.NewKeyring()
	g.opts.SSH = map[string]agent.Agent{defaultAgent: keys}
	g.refused(ErrInvalid, "unable to authenticate")
	g.must(keys.Add(agent.AddedKey{PrivateKey: userKey}))
	g.equal("files", g.build().files, tree{"tmp/l": file + "L"})

	g.write(".ssh/known_hosts", knownhosts.Line([]string{host}, user.PublicKey()))
	g.refused(ErrInvalid, "known_hosts:1")
	g.write(".ssh/known_hosts", knownhosts.Line([]string{host}, server.PublicKey()))
	g.add("ssh://git@" + host + "/missing.git")
	g.refused(ErrInvalid, "does not appear to be a git repository")
}

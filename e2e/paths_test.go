package e2e

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/sandbox"
)

func testPaths(t *testing.T, s sandboxAPI) {
	ctx, as := t.Context(), host.Access{}
	write := func(path, content string, opts host.WriteOptions) (host.FileInfo, error) {
		return s.WriteFrom(ctx, path, strings.NewReader(content), opts)
	}
	read := func(path string, opts host.ReadOptions) string {
		var content strings.Builder
		fatal.If(t, s.ReadTo(ctx, path, &content, opts))
		return content.String()
	}
	summary := func(f host.FileInfo) string {
		return fmt.Sprintf("%s %s %o %s:%s %v", f.Path, f.Type, f.Mode, f.Owner, f.Group, f.Xattrs)
	}
	const odd = "p/a b/&=#é"
	f := must1(write(odd, "hello", host.WriteOptions{Perm: 0o666, Xattrs: map[string]string{"user.k.a": "1=2", "user.other": "x"}}))(t)
	assertEqual(t, "a new file", summary(f), "/home/user/"+odd+" file 666 user:user map[user.k.a:1=2 user.other:x]")
	assertEqual(t, "its time", fmt.Sprint(f.ModTime.Unix()), runScript(t, s, "stat -c %Y '"+odd+"'"))
	f = must1(write(odd, " world", host.WriteOptions{
		Access: host.Access{User: "77:extra"}, Append: true, Chown: true, DropXattrs: "user.k.", Xattrs: map[string]string{"user.k.b": "3"},
	}))(t)
	assertEqual(t, "written again", summary(f), "/home/user/"+odd+" file 666 77:extra map[user.k.b:3 user.other:x]")
	assertEqual(t, "part of it", read("~/"+odd, host.ReadOptions{Offset: 4, Length: 3}), "o w")
	_, err := s.WriteFrom(ctx, odd, iotest.ErrReader(errors.New("broken")), host.WriteOptions{})
	assertEqual(t, "after a source that fails", fmt.Sprint(err != nil, " ", read(odd, host.ReadOptions{})), "true hello world")

	assertEqual(t, "a directory", summary(must1(s.Mkdir(ctx, "p/d/e", 0o700, as))(t)), "/home/user/p/d/e dir 700 user:user map[]")
	runScript(t, s, "ln -s d/e p/link; ln -s gone p/loose")
	f = must1(s.Stat(ctx, "p/link", as))(t)
	assertEqual(t, "a symlink", fmt.Sprintln(f.Type, f.Link, f.Target, f.TargetType), "symlink d/e /home/user/p/d/e dir\n")
	list := func(dir string, depth int) (names string) {
		for _, f := range must1(s.List(ctx, dir, depth, as))(t) {
			names += strings.TrimPrefix(f.Path, "/home/user/p/") + ","
		}
		return names
	}
	assertEqual(t, "one level", list("p", 1), "a b,d,link,loose,")
	assertEqual(t, "two levels", list("p", 2), "a b,a b/&=#é,d,d/e,link,loose,")

	// The second and third moves are between filesystems.
	must1(s.Move(ctx, "p/a b", "p/new/moved", as))(t)
	must1(s.Move(ctx, "p/new", "/dev/shm/far", as))(t)
	must1(s.Move(ctx, "/dev/shm/far/moved", "p/d/e", as))(t)
	assertEqual(t, "after the moves", list("p", 9), "d,d/e,d/e/&=#é,link,loose,")
	assertEqual(t, "what was moved", runScript(t, s, "stat -c '%a %u' p/link/*; cat p/link/*"), "666 77\nhello world")

	only := func(_ any, err error) error { return err }
	restricted := host.Access{Restricted: true}
	for i, c := range []struct{ err, want error }{
		{only(s.Stat(ctx, "absent", as)), fs.ErrNotExist},
		{only(s.Mkdir(ctx, "p/d", 0, as)), fs.ErrExist},
		{only(s.Move(ctx, "absent", "p/x/y", as)), fs.ErrNotExist},
		{only(s.Move(ctx, "p", "p/d/inside", as)), host.ErrInvalidOption},
		{only(s.Move(ctx, "p", "", as)), host.ErrInvalidOption},
		{only(s.List(ctx, "/tmp/baked", 1, as)), host.ErrInvalidOption},
		{only(s.List(ctx, "p", 0, as)), host.ErrInvalidOption},
		{only(s.Stat(ctx, "p", host.Access{User: "ghost"})), host.ErrInvalidOption},
		{only(write("p", "x", host.WriteOptions{})), host.ErrInvalidOption},
		{only(write("p/x", "x", host.WriteOptions{Xattrs: map[string]string{"trusted.x": ""}})), host.ErrInvalidOption},
		{only(write("/etc/passwd", "x", host.WriteOptions{Access: restricted})), fs.ErrPermission},
		{only(s.List(ctx, "/root", 1, restricted)), fs.ErrPermission},
		{only(s.List(ctx, "/root", 1, as)), nil},
		{s.ReadTo(ctx, "p", io.Discard, host.ReadOptions{}), host.ErrInvalidOption},
		{s.Remove(ctx, "", true, as), host.ErrInvalidOption},
		{s.Remove(ctx, "p", false, as), fs.ErrExist},
		{s.Remove(ctx, "p", true, as), nil},
		{s.Remove(ctx, "p", false, as), fs.ErrNotExist},
		{s.Remove(ctx, "/dev/shm/far", true, as), nil},
		{s.Remove(ctx, "p", true, as), nil},
	} {
		if !errors.Is(c.err, c.want) {
			t.Errorf("case %d: got %v, want %v", i, c.err, c.want)
		}
	}
}

func testWatch(t *testing.T, s sandboxAPI) {
	ctx := t.Context()
	_, err := s.Watch(ctx, "w", host.WatchOptions{})
	assertIs(t, err, fs.ErrNotExist)
	runScript(t, s, "mkdir -p w/old")
	flat := must1(s.Watch(ctx, "w", host.WatchOptions{}))(t)
	defer flat.Close()
	deep := must1(s.Watch(ctx, "w", host.WatchOptions{Recursive: true, WithInfo: true}))(t)
	defer deep.Close()
	poll := func(w host.Watcher) (events string) {
		fatal.If(t, w.Sync())
		for e := must1(w.Next())(t); e.Op != sandbox.OpSync; e = must1(w.Next())(t) {
			events += fmt.Sprint(e.Op, " ", e.Path, ",")
		}
		return events
	}

	must1(s.WriteFrom(ctx, "w/f", iotest.OneByteReader(strings.NewReader("some text")), host.WriteOptions{DropXattrs: "user.k."}))(t)
	assertEqual(t, "an upload", poll(flat), "create f,chmod f,write f,")
	assertEqual(t, "its owner", must1(deep.Next())(t).Info.Path, "/home/user/w/f")
	poll(deep)
	runScript(t, s, "mkdir -p w/old/a/b")
	assertContains(t, poll(deep), "create old/a,create old/a/b,")
	runScript(t, s, "mv w/old w/new")
	assertEqual(t, "a rename", poll(deep), "rename old,create new,")
	runScript(t, s, "echo > w/new/a/b/c; rm w/f")
	assertEqual(t, "below the new name", poll(deep), "create new/a/b/c,write new/a/b/c,remove f,")
	assertEqual(t, "one level", poll(flat), "rename old,create new,remove f,")

	fatal.If(t, s.Remove(ctx, "w", true, host.Access{}))
	for err = nil; err == nil; {
		_, err = flat.Next()
	}
	assertIs(t, err, io.EOF)
}

func testFileCommands(t *testing.T, n *node, id string) {
	n.ok("sbxpull", "fs", "mkdir", id, "c/d", "-m", "750")
	watch := n.command("sbxpull", "fs", "watch", id, "c")
	events, progress := must1(watch.StdoutPipe())(t), must1(watch.StderrPipe())(t)
	fatal.If(t, watch.Start())
	must1(bufio.NewReader(progress).ReadString('\n'))(t)

	write := n.command("sbxpull", "fs", "write", id, "c/d/f", "-u", "root", "--xattr", "user.a=b")
	write.Stdin = strings.NewReader("content")
	assertEqual(t, "write", n.finish(write), result{})
	n.ok("sbxpull", "fs", "mv", id, "c/d/f", "c/\x1b[2J")
	assertEqual(t, "cat", n.ok("sbxpull", "fs", "cat", id, "c/\x1b[2J").stdout, "content")
	assertContains(t, n.ok("sbxpull", "fs", "stat", id, "c/\x1b[2J").stdout, "root:root", "user.a=b")
	assertContains(t, n.ok("sbxpull", "fs", "ls", id, "c").stdout, `"/home/user/c/\x1b[2J"`, "0750  user:user")
	n.fails("not empty", "sbxpull", "fs", "rm", id, "c")
	n.ok("sbxpull", "fs", "rm", "-r", id, "c")
	assertContains(t, string(must1(io.ReadAll(events))(t)), `create "\x1b[2J"`, "remove d\n")
	fatal.If(t, watch.Wait())
}

func testLargeFile(t *testing.T, n *node, s *client.Sandbox) {
	skipInLab(t, "it moves 200 MB")
	const size = 65 << 20
	ctx, sent, received := t.Context(), sha256.New(), sha256.New()
	content := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)
	// With no length, this route must stream and yet replace the file atomically.
	request := must1(http.NewRequestWithContext(ctx, http.MethodPut, "http://daemon/v1/sandboxes/"+s.ID()+"/file?path=large", content))(t)
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return unixsock.Dial(n.dirs.DaemonSocket())
	}}
	reply, err := transport.RoundTrip(request)
	fatal.If(t, err)
	defer reply.Body.Close()
	assertEqual(t, "status", reply.StatusCode, http.StatusNoContent)
	received.Write(must1(s.ReadFile(ctx, "large", size))(t))
	assertEqual(t, "digest", fmt.Sprintf("%x", received.Sum(nil)), fmt.Sprintf("%x", sent.Sum(nil)))
	fatal.If(t, s.Remove(ctx, "large", false, host.Access{}))
}

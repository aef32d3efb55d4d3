package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"image/png"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/target"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/css"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/remote"
)

func skipChromiumInLab(t *testing.T) {
	if inLab {
		t.Skip("Chromium takes hours under two layers of emulation")
	}
}

var chromiumTemplate = &sharedTemplate{name: "chromium", recipe: func(t *testing.T) (string, []string) {
	skipChromiumInLab(t)
	return "../templates/chromium", []string{"--from", baseImage(t, "chromium")}
}}

// chromiumRef is the shipped template. $SBX_TEST_CHROMIUM may name a build of
// it in a store, which saves minutes while working on these tests.
func chromiumRef(t *testing.T) string {
	if ref := os.Getenv("SBX_TEST_CHROMIUM"); ref != "" {
		return ref
	}
	return chromiumTemplate.ref(t)
}

const scriptsPage = `<!doctype html><meta charset="utf-8"><title>Scripts</title><body style="font: 64px sans-serif">
<p id="japanese" lang="ja">日本語のページ</p><p id="arabic" lang="ar">صفحة عربية</p><p id="emoji">🦊🌍🚀</p><input id="field">`

// pageServer serves scriptsPage, and returns its address as a guest names it.
func pageServer(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, scriptsPage) }))
	t.Cleanup(server.Close)
	return strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "host.sbx.internal", 1)
}

// browser is a restored Chromium that has loaded a page.
type browser struct {
	id string
	// address leads to its debugging port.
	address string
	// tab is the chromedp context of the page.
	tab context.Context
}

// openPage restores a clone and loads a page straight after ready, with no sleep or retry.
func openPage(n *node, ref, server string, flags ...string) browser {
	t := n.t
	t.Helper()
	sandbox := n.start(ref, append(flags, "-p", "0:9222", "--allow", server)...)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	// The URL that Chromium advertises is used as it is. chromedp would ask for it
	// itself, but with a deadline that is too short for emulation.
	var version struct{ WebSocketDebuggerURL string }
	b := browser{id: sandbox.ID, address: sandbox.Ports[0].Address}
	if status, body := b.get(t, "/json/version", ""); json.Unmarshal([]byte(body), &version) != nil {
		t.Fatalf("status %d: %s", status, body)
	}
	ctx, disconnect := remote.NewAllocator(ctx, version.WebSocketDebuggerURL, remote.WithDialTimeout(patience))
	tab, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(func() { closeTab(); disconnect(); cancel() })
	if err := chromedp.Do(tab, chromedp.Navigate("http://"+server+"/")); err != nil {
		t.Fatalf("loading a page: %v", err)
	}
	if title, err := chromedp.Run(tab, chromedp.Title()); title != "Scripts" {
		t.Fatalf("the page's title is %q: %v", title, err)
	}
	b.tab = tab
	return b
}

// get asks the debugging port, with host as the Host header unless it is empty.
func (b browser) get(t *testing.T, path, host string) (int, string) {
	t.Helper()
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+b.address+path, nil)
	request.Host = host
	response, err := (&http.Client{Timeout: patience}).Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(body)
}

// fonts returns the families in which an element's text was drawn.
func (b browser) fonts(t *testing.T, selector string) (families string) {
	t.Helper()
	nodes, err := chromedp.Run(b.tab, chromedp.QueryNodeIDs(chromedp.CSS(selector)))
	if err != nil {
		t.Fatal(err)
	}
	_, _ = chromedp.Call(b.tab, css.Enable, cdp.Empty{}) // the next call fails without it
	used, err := chromedp.Call(b.tab, css.GetPlatformFontsForNode, css.GetPlatformFontsForNodeParams{NodeID: nodes[0]})
	if err != nil {
		t.Fatal(err)
	}
	for _, font := range used.Fonts {
		families += font.FamilyName + ";"
	}
	return families
}

// colourful counts the pixels of a PNG that are far from grey.
func colourful(t *testing.T, data []byte) (count int) {
	picture, err := png.Decode(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	for y := range picture.Bounds().Dy() {
		for x := range picture.Bounds().Dx() {
			if r, g, b, _ := picture.At(x, y).RGBA(); max(r, g, b)-min(r, g, b) > 0xa000 {
				count++
			}
		}
	}
	return count
}

func loadInClones(n *node, ref, server string, count int) {
	for i := range count {
		var id string
		n.t.Run(fmt.Sprint("clone ", i+1), func(t *testing.T) { id = openPage(n.in(t), ref, server).id })
		if id != "" {
			n.ok("sbxpull", "stop", id)
		}
	}
}

func TestChromium(t *testing.T) {
	t.Parallel()
	ref, n, server := chromiumRef(t), newNode(t), pageServer(t)
	audit := filepath.Join(t.TempDir(), "audit")
	b := openPage(n, ref, server, "--audit-log", audit)

	t.Run("draws real glyphs", func(t *testing.T) {
		picture, err := chromedp.Run(b.tab, chromedp.CaptureScreenshot())
		if err != nil {
			t.Fatal(err)
		}
		// "go test -artifacts" keeps it.
		if err := os.WriteFile(filepath.Join(t.ArtifactDir(), "screenshot.png"), picture, 0o644); err != nil {
			t.Fatal(err)
		}
		if pixels := colourful(t, picture); pixels < 1000 {
			t.Errorf("the emoji have %d coloured pixels", pixels)
		}
		assertContains(t, b.fonts(t, "#japanese"), "CJK JP")
		assertContains(t, b.fonts(t, "#emoji"), "Color Emoji")
		// Several of the fonts have Arabic, and a box is drawn in one that has not.
		family, _, _ := strings.Cut(b.fonts(t, "#arabic"), ";")
		assertContains(t, n.in(t).sh(b.id, "fc-list :lang=ar family"), family)
	})
	t.Run("found a font cache", func(t *testing.T) {
		assertEqual(t, "caches of its own", n.in(t).sh(b.id, "ls ~/.cache/fontconfig/*cache* 2>/dev/null || true; test -n \"$(ls /var/cache/fontconfig/*cache*)\""), "")
	})
	t.Run("is sandboxed", func(t *testing.T) {
		status := n.in(t).sh(b.id, `p=$(pgrep -nf -- '--type=rendere[r]'); cat /proc/$p/status
			[ "$(readlink /proc/$p/ns/user)" = "$(readlink /proc/1/ns/user)" ] || echo own namespace`, "-u", "root")
		assertContains(t, status, "Uid:\t1000", "Seccomp:\t2", "own namespace")
	})
	t.Run("keeps the Host rule", func(t *testing.T) {
		_, body := b.get(t, "/json/version", "")
		assertContains(t, body, "ws://"+b.address+"/devtools/browser/")
		_, body = b.get(t, "/json/version", "sandbox.example")
		assertContains(t, body, "not an IP address or localhost")
	})
	t.Run("has shared memory and localhost", func(t *testing.T) {
		assertEqual(t, "as the user", n.in(t).sh(b.id, `id -un; stat -c %a /tmp; df -m --output=size /dev/shm | tail -1 | tr -d ' '
			head -c 200M /dev/zero > /dev/shm/big; rm /dev/shm/big
			python3 -c 'import multiprocessing, socket; socket.create_server(("localhost", 0)); print(multiprocessing.Pool(2).map(abs, [-1, -2]))'`),
			"browser\n1777\n512\n[1, 2]")
	})
	t.Run("asks for nothing by itself", func(t *testing.T) {
		decisions, _ := os.ReadFile(audit)
		if !bytes.Contains(decisions, []byte(`"allow"`)) || bytes.Contains(decisions, []byte(`"deny"`)) {
			t.Errorf("the audit log:\n%s", decisions)
		}
	})
	n.ok("sbxpull", "stop", b.id)
	loadInClones(n, ref, server, 1)
}

// typedText asks a browser that is already open what its page's field holds.
func (n *node) typedText(id string) string {
	t := n.t
	t.Helper()
	n.ok("sbxpull", "update", id, "-p", "0:9222")
	b := browser{address: n.info(id).Ports[0].Address}
	var pages []struct{ ID, Title string }
	var version struct{ WebSocketDebuggerURL string }
	for path, into := range map[string]any{"/json/list": &pages, "/json/version": &version} {
		_, body := b.get(t, path, "")
		fatal.If(t, json.Unmarshal([]byte(body), into))
	}
	page := slices.IndexFunc(pages, func(p struct{ ID, Title string }) bool { return p.Title == "Scripts" })
	if page < 0 {
		t.Fatalf("its pages: %v", pages)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	ctx, disconnect := remote.NewAllocator(ctx, version.WebSocketDebuggerURL, remote.WithDialTimeout(patience))
	tab, closeTab := chromedp.NewContext(ctx, chromedp.WithTargetID(target.ID(pages[page].ID)))
	t.Cleanup(func() { cancel(); closeTab(); disconnect() })
	return must1(chromedp.Run(tab, chromedp.Value("#field")))(t)
}

func TestChromiumIsForkedAndMovedWithItsPage(t *testing.T) {
	t.Parallel()
	ref, n, s3 := chromiumRef(t), newNode(t), sharedS3(t)
	n.env = testserver.S3Env(s3.URL)
	b := openPage(n, ref, pageServer(t))
	fatal.If(t, chromedp.Do(b.tab, chromedp.SendKeys("#field", "typed")))
	forks := strings.Fields(n.id("fork", b.id, "--count", "3"))
	assertEqual(t, "the source", must1(chromedp.Run(b.tab, chromedp.Value("#field")))(t), "typed")
	n.ok("sbxpull", "stop", b.id)
	for i, fork := range forks {
		if assertEqual(t, "a fork", n.typedText(fork), "typed"); i < 2 {
			n.ok("sbxpull", "stop", fork)
		}
	}
	n.ok("sbxpull", "pause", forks[2], "--push", s3.Ref("browser:paused"))
	other := newNode(t)
	other.env = n.env
	assertEqual(t, "on another host", other.typedText(other.id("resume", s3.Ref("browser:paused"))), "typed")
}

func TestChromiumWithoutUserNamespacesShowsItsOwnError(t *testing.T) {
	t.Parallel()
	skipChromiumInLab(t)
	dir := writeTree(t, map[string]string{"template.yaml": "name: unfit\nfrom: " + baseImage(t, "chromium") + `
network: none
start: |
  echo 0 > /proc/sys/user/max_user_namespaces
  HOME=/tmp exec setpriv --reuid 1000 --regid 1000 --clear-groups /usr/lib/chromium/chromium --headless --remote-debugging-port=9222
ready: {tcp: 9222}
`})
	r := newNode(t).fails("stage start", "sbxbuild", buildArgs(dir)...)
	_, message, _ := strings.Cut(r.stderr, "sbxbuild: ")
	assertContains(t, message, "No usable sandbox")
}

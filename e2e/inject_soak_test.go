//go:build soak

package e2e

import (
	"archive/zip"
	"fmt"
	"io"
	"net/http"
	"testing"
)

func TestSoakInjectionWithPipAndNode(t *testing.T) {
	skipInLab(t, "pip takes too long there")
	const wheel = "/private-1-py3-none-any.whl"
	n := newNode(t)
	n.build("../templates/terminal", "--from", baseImage(t, "clients"), "-t", "clients:1")
	n.env = []string{"TOKEN=value"}
	heard := make(chan struct{})
	api := n.newTrustedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer value":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/private/":
			w.Header().Set("Content-Type", "text/html")
			fmt.Fprintf(w, "<!DOCTYPE html><a href=%q>wheel</a>", wheel)
		case r.URL.Path == wheel:
			writeWheel(w)
		case r.URL.Path == "/events": // it goes on only when the client has the first
			fmt.Fprint(w, "first ")
			_ = http.NewResponseController(w).Flush()
			select {
			case <-heard:
				fmt.Fprint(w, r.Proto)
			case <-r.Context().Done():
			}
		case r.URL.Path == "/heard":
			heard <- struct{}{}
		}
	}))
	id := n.start("clients:1", "--allow", api, "-e", "API=https://"+api, "--inject", "host="+api+",header=Authorization,prefix=Bearer ,env=TOKEN").ID

	assertEqual(t, "pip and urllib", n.sh(id, `pip install -q --disable-pip-version-check --target . --index-url $API private
		python3 -c "import private, urllib.request; print(private.name, urllib.request.urlopen('$API').status)"`), "mine 200")
	assertEqual(t, "Node", n.ok("sbxpull", "exec", id, "--", "node", "-e", `
		const api = process.env.API, show = async (body) => {
			let text = "";
			for await (const part of body) { if (!text) await fetch(api + "/heard"); text += Buffer.from(part); }
			console.log(text);
		};
		(async () => {
			await show((await fetch(api + "/events")).body);
			await show(require("http2").connect(api).request({":path": "/events"}));
			process.exit();
		})()`).stdout, "first HTTP/1.1\nfirst HTTP/2.0\n")
}

func writeWheel(w io.Writer) {
	archive := zip.NewWriter(w)
	defer archive.Close()
	for name, text := range map[string]string{
		"private.py":                   "name = 'mine'\n",
		"private-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: private\nVersion: 1\n",
		"private-1.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"private-1.dist-info/RECORD":   "",
	} {
		if file, err := archive.Create(name); err == nil {
			fmt.Fprint(file, text)
		}
	}
}

package recipe

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Ready says when the start command is up: every probe that is set has passed.
type Ready struct {
	// HTTP is a URL in the guest that answers with a status below 400.
	HTTP string `json:"http,omitempty"`
	// TCP is a port in the guest that accepts a connection.
	TCP int `json:"tcp,omitempty"`
	// Command exits with status 0. Its Timeout bounds one try, if set.
	Command *Command      `json:"command,omitempty"`
	Timeout time.Duration `json:"timeoutNanos"`
}

// ready decodes a mapping of probes. A URL, a port or a command alone stands for its probe.
func (p *parser) ready(n yamlfile.Node) error {
	r := &Ready{Timeout: defaultReadyTimeout}
	p.Ready = r
	probes := yamlfile.Fields{
		"http":    yamlfile.Value(&r.HTTP, parseURL),
		"tcp":     yamlfile.Value(&r.TCP, parsePort),
		"command": p.command(&r.Command, 0).Then(r.noteHealthCheck),
		"timeout": timeout(&r.Timeout),
	}
	text, _ := n.Text()
	text = strings.ToLower(strings.TrimSpace(text))
	switch {
	case strings.HasPrefix(text, "http://") || strings.HasPrefix(text, "https://"):
		return probes["http"](n)
	case text != "" && strings.Trim(text, "0123456789") == "":
		return probes["tcp"](n)
	case !n.IsMap():
		return probes["command"](n)
	}
	if err := probes.Decode(n); err != nil {
		return err
	}
	if r.HTTP == "" && r.TCP == 0 && r.Command == nil {
		return errors.New(`there is nothing to wait for: add "http", "tcp" or "command"`)
	}
	return nil
}

// noteHealthCheck lets "image" stand for its HEALTHCHECK here, as it does for its CMD under start.
func (r *Ready) noteHealthCheck() error {
	if c := r.Command; strings.EqualFold(c.Shell, "image") {
		c.Shell, c.HealthCheck = "", true
	}
	return nil
}

func parseURL(s string) (string, error) {
	if s = strings.TrimSpace(s); !strings.Contains(s, "://") {
		s = "http://" + s
	}
	u, err := url.Parse(s)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return "", fmt.Errorf("%.80q is not an HTTP URL: write it like http://127.0.0.1:8080/health", s)
	}
	if u.Hostname() == "" || strings.Trim(u.Host, "0123456789") == "" {
		return "", fmt.Errorf("%.80q has no host: write it like http://127.0.0.1:8080/health", s)
	}
	_, err = parsePort(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "80")))
	return u.String(), err
}

// parsePort reads PORT, or HOST:PORT where HOST is the guest itself.
func parsePort(s string) (int, error) {
	s = strings.TrimSpace(s)
	if host, port, err := net.SplitHostPort(s); err == nil {
		ip := net.ParseIP(host)
		if host != "" && !strings.EqualFold(host, "localhost") && !ip.IsLoopback() && !ip.IsUnspecified() && !ip.Equal(wire.GuestIP[:]) {
			return 0, fmt.Errorf("%.80q is not the guest: probes go to a port on any of its addresses, so write 127.0.0.1", host)
		}
		s = port
	}
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%.40q is not a port from 1 to 65535", s)
	}
	return int(port), nil
}

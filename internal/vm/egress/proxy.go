package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	"golang.org/x/net/proxy"
)

var errTunnelRefused = errors.New("the proxy refused to tunnel")

// hostPort is how a proxy is asked for r.
func (r route) hostPort(port uint16) string {
	if r.name != "" {
		return net.JoinHostPort(r.name, strconv.Itoa(int(port)))
	}
	return netip.AddrPortFrom(r.targets[0], port).String()
}

func (g *gateway) proxyFor(r route, port uint16) (*url.URL, error) {
	if slices.ContainsFunc(r.targets, netip.Addr.IsLoopback) {
		return nil, nil
	}
	ask := func(scheme string) (*url.URL, error) {
		return g.Proxy(&url.URL{Scheme: scheme, Host: r.hostPort(port)})
	}
	if port == httpPort {
		return ask("http")
	}
	proxy, err := ask("https")
	if proxy == nil && err == nil && port != httpsPort {
		return ask("http")
	}
	return proxy, err
}

// proxied reports whether web traffic for r goes through a proxy.
func (g *gateway) proxied(r route) bool {
	return slices.ContainsFunc([]uint16{httpPort, httpsPort}, func(port uint16) bool {
		proxy, _ := g.proxyFor(r, port)
		return proxy != nil
	})
}

// connectThrough needs no entry for the proxy itself: that is the host's choice.
func (g *gateway) connectThrough(ctx context.Context, via *url.URL, p permit) (upstream, error) {
	target := p.hostPort(p.port)
	if via.Scheme == "socks5" || via.Scheme == "socks5h" {
		conn, err := g.dialSOCKS(ctx, via, target)
		return upstream{conn: conn}, err
	}
	// Most proxies tunnel to port 443 alone, and take plain HTTP as requests.
	if p.port != httpPort {
		conn, err := g.tunnel(ctx, via, target)
		if p.port == httpsPort || !errors.Is(err, errTunnelRefused) {
			return upstream{conn: conn}, err
		}
	}
	conn, err := g.dialProxy(ctx, via)
	return upstream{conn: conn, webProxy: via}, err
}

func (g *gateway) dialProxy(ctx context.Context, via *url.URL) (net.Conn, error) {
	port := "80"
	if via.Scheme == "https" {
		port = "443"
	}
	conn, err := g.Dialer.DialContext(ctx, "tcp", net.JoinHostPort(via.Hostname(), cmp.Or(via.Port(), port)))
	if err != nil {
		return nil, fmt.Errorf("connecting to the proxy: %w", err)
	}
	if via.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: via.Hostname()})
	}
	return conn, nil
}

func (g *gateway) tunnel(ctx context.Context, via *url.URL, target string) (net.Conn, error) {
	conn, err := g.dialProxy(ctx, via)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{}}
	setProxyCredentials(request.Header, via)
	if err = request.Write(conn); err == nil {
		err = readTunnelReply(conn, request)
	}
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("asking the proxy for %s: %w", target, err)
	}
	return conn, nil
}

func readTunnelReply(conn net.Conn, request *http.Request) error {
	reply, err := http.ReadResponse(bufio.NewReader(byteByByte{io.LimitReader(conn, maxHead)}), request) //nolint:bodyclose // its body is the tunnel
	if err == nil && reply.StatusCode/100 != 2 {
		return fmt.Errorf("%w: %s", errTunnelRefused, reply.Status)
	}
	return err
}

// byteByByte keeps a buffer from reading past a reply, into a server's greeting.
type byteByByte struct{ io.Reader }

func (r byteByByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }

func setProxyCredentials(header http.Header, via *url.URL) {
	header.Del("Proxy-Authorization")
	if via.User != nil {
		password, _ := via.User.Password()
		header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(via.User.Username()+":"+password)))
	}
}

func (g *gateway) dialSOCKS(ctx context.Context, via *url.URL, target string) (net.Conn, error) {
	forward := &socksForward{ctx: ctx, dialer: g.Dialer}
	dialer, err := proxy.FromURL(via, forward)
	if err != nil {
		return nil, err
	}
	// Dial, unlike DialContext, returns the bare connection, which can half-close.
	conn, err := dialer.Dial("tcp", target)
	if forward.release != nil {
		forward.release()
	}
	return conn, err
}

// socksForward connects to a SOCKS proxy, and ends the handshake when ctx ends.
type socksForward struct {
	ctx     context.Context
	dialer  Dialer
	release func() bool
}

func (f *socksForward) Dial(network, address string) (net.Conn, error) {
	conn, err := f.dialer.DialContext(f.ctx, network, address)
	if err == nil {
		f.release = context.AfterFunc(f.ctx, func() { conn.Close() })
	}
	return conn, err
}

package egress

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math"
	"net"
	"slices"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// maxRequestLine is as far as sniff looks.
const maxRequestLine = 8 << 10

// relay carries one connection until both directions have ended, and closes both
// sides. When either fails, both are reset, so that a cut stream never passes
// for a whole one.
func (g *gateway) relay(guest net.Conn, up upstream, f *flow) {
	defer guest.Close()
	defer up.conn.Close()
	finish := func(to net.Conn, err error) {
		if err != nil {
			reset(guest)
			reset(up.conn)
		} else if half, ok := to.(interface{ CloseWrite() error }); !ok || half.CloseWrite() != nil {
			to.Close()
		}
	}
	switched := make(chan bool, 1)
	replied := make(chan struct{})
	go func() {
		defer close(replied)
		finish(guest, copyReplies(guest, up.conn, switched))
	}()
	if !f.permit.byName && up.webProxy == nil {
		_, err := io.Copy(up.conn, guest)
		finish(up.conn, err)
	} else {
		limit := &io.LimitedReader{R: guest, N: math.MaxInt64}
		in := inspector{gateway: g, flow: f, up: up, limit: limit, switched: switched, client: bufio.NewReaderSize(limit, maxRequestLine)}
		finish(up.conn, in.forward())
	}
	<-replied
}

func reset(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(sec int) error }); ok {
		_ = tcp.SetLinger(0) // it is closed either way
	}
	conn.Close()
}

// copyReplies also tells whether the server began by switching protocols.
func copyReplies(guest io.Writer, server io.Reader, switched chan<- bool) error {
	first := make([]byte, 512)
	n, err := server.Read(first)
	switched <- bytes.HasPrefix(first[:n], []byte("HTTP/1.1 101"))
	if n > 0 {
		if _, err := guest.Write(first[:n]); err != nil {
			return err
		}
	}
	if err == nil {
		_, err = io.Copy(guest, server)
	} else if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// inspector passes a client's bytes on only when they are for an allowed name.
type inspector struct {
	*gateway
	*flow
	up       upstream
	client   *bufio.Reader
	limit    *io.LimitedReader // beneath client
	switched <-chan bool
}

func (in *inspector) forward() error {
	kind, err := sniff(in.client)
	switch {
	case errors.Is(err, io.EOF):
		return nil
	case err != nil:
		return err
	case kind == httpProtocol:
		return in.forwardRequests()
	case in.up.webProxy != nil:
		return in.refuse("tcp", in.permit.name, "the host's proxy carries only plain HTTP to this port")
	case kind == tlsProtocol:
		name, hello := readServerName(in.client)
		if !in.allows(name) {
			return in.refuse("tls", name, "the TLS server name is not one that opened this address")
		}
		if err := in.note("tls", name); err != nil {
			return err
		}
		if _, err := in.up.conn.Write(hello); err != nil {
			return err
		}
	case in.permit.port == httpPort || in.permit.port == httpsPort:
		return in.refuse("tcp", in.permit.name, "a name opens ports 80 and 443 only to HTTP and TLS")
	}
	_, err = io.Copy(in.up.conn, in.client)
	return err
}

func (in *inspector) allows(text string) bool {
	name, ok := policy.CanonicalName(text)
	return ok && slices.Contains(in.permit.names, name) && in.Control.use(in.flow, name)
}

// note records traffic for an allowed name other than the one already recorded.
func (in *inspector) note(protocol, text string) error {
	about := in.permit.about
	if name, _ := policy.CanonicalName(text); name != about.Name {
		about.Protocol, about.Name = protocol, name
		return in.enforce(about, policy.Verdict{Allowed: true, Reason: "another allowed name of this address"})
	}
	return nil
}

func (in *inspector) refuse(protocol, name, reason string) error {
	about := in.permit.about
	about.Protocol, about.Name = protocol, name
	return in.enforce(about, policy.Deny(reason))
}

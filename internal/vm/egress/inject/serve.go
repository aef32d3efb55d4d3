package inject

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"
)

const (
	handshakeTimeout = 30 * time.Second
	maxHead          = 64 << 10
	// window is how much of one HTTP/2 stream is held for a side that does not read.
	window = 1 << 20
)

// silent drops net/http's notes on a client's faults, of which a guest could make any number.
var silent = log.New(io.Discard, "", 0)

// Server is the far end of a connection that the network policy has allowed.
type Server struct {
	Name string
	Port uint16
	TLS  bool
	// Dial connects to it. It is called again if the server ends a connection that the guest keeps.
	Dial func(context.Context) (net.Conn, error)
	// Refused is told why something was not passed on.
	Refused func(reason string)
}

// session is one connection of the guest's.
type session struct {
	Server
	injector *Injector
	ctx      context.Context
	// protocol is what both sides speak over TLS, and first the connection that showed it.
	protocol []string
	first    chan net.Conn
}

// Serve passes on the requests of one connection, until that or ctx ends.
func (in *Injector) Serve(ctx context.Context, guest net.Conn, server Server) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	closing := &closingConn{Conn: guest, closed: cancel}
	context.AfterFunc(ctx, func() { closing.Close() })
	s := &session{Server: server, injector: in, ctx: ctx, first: make(chan net.Conn, 1)}
	if guest = closing; s.TLS {
		secured := tls.Server(guest, &tls.Config{GetConfigForClient: s.greet})
		limited, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		if secured.HandshakeContext(limited) != nil {
			return
		}
		guest = secured
	}
	transport := &http.Transport{
		DialContext: s.dial, DialTLSContext: s.dial, ForceAttemptHTTP2: true, MaxConnsPerHost: 1,
		DisableCompression: true, ExpectContinueTimeout: time.Second, MaxResponseHeaderBytes: window,
		HTTP2: &http.HTTP2Config{StrictMaxConcurrentRequests: true, MaxReceiveBufferPerStream: window},
	}
	defer transport.CloseIdleConnections()
	web := &http.Server{
		Handler: s.handler(transport), ErrorLog: silent, MaxHeaderBytes: maxHead, DisableGeneralOptionsHandler: true,
		BaseContext: func(net.Listener) context.Context { return ctx },
		HTTP2:       &http.HTTP2Config{MaxConcurrentStreams: 100, MaxReadFrameSize: maxHead},
	}
	_ = web.Serve(&oneConn{conn: guest, done: ctx.Done()}) // it ends with ctx
}

// greet shakes hands with the server first, so that the guest's handshake fails
// where its own would have, and ends in the protocol that the server chose.
func (s *session) greet(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	s.protocol = slices.DeleteFunc(slices.Clone(hello.SupportedProtos), func(p string) bool { return p != "h2" && p != "http/1.1" })
	conn, err := s.dial(hello.Context(), "", "")
	if err != nil {
		return nil, err
	}
	s.first <- conn
	s.protocol = nil
	if chosen := conn.(*tls.Conn).ConnectionState().NegotiatedProtocol; chosen != "" {
		s.protocol = []string{chosen}
	}
	certificate, err := s.injector.current.Load().authorities.issue(s.Name)
	return &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: s.protocol, SessionTicketsDisabled: true}, err
}

// dial ignores the address that it is given: no request can choose where it goes.
func (s *session) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	select {
	case conn := <-s.first:
		return conn, nil
	default:
	}
	raw, err := s.Dial(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(s.ctx, func() { raw.Close() })
	conn := &closingConn{Conn: raw, closed: func() { stop() }}
	if !s.TLS {
		return conn, nil
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	secured := tls.Client(conn, &tls.Config{ServerName: s.Name, RootCAs: s.injector.Roots, NextProtos: s.protocol})
	if err := secured.HandshakeContext(ctx); err != nil {
		conn.Close()
		s.Refused("the server could not be verified: " + err.Error())
		return nil, err
	}
	return secured, nil
}

// closingConn tells when it is closed, which http.Server does not for one that was hijacked.
type closingConn struct {
	net.Conn
	closed func()
}

func (c *closingConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// oneConn is a listener that accepts conn, and then waits for done.
type oneConn struct {
	conn net.Conn
	done <-chan struct{}
	once sync.Once
}

func (l *oneConn) Accept() (conn net.Conn, _ error) {
	if l.once.Do(func() { conn = l.conn }); conn != nil {
		return conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }

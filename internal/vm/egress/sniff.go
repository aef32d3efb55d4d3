package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"

	"golang.org/x/net/http/httpguts"
)

// maxHead bounds a TLS ClientHello, and the line and headers of a request.
const maxHead = 64 << 10

type protocol int

const (
	otherProtocol protocol = iota
	tlsProtocol
	httpProtocol
)

// sniff tells a client's protocol from as few bytes as it can, since a client of
// another protocol may now be waiting for a reply. It consumes none. What a
// lenient server could take for HTTP counts as HTTP.
func sniff(client *bufio.Reader) (protocol, error) {
	const tlsHandshake = 0x16
	var sawMethod, sawSpace bool
	for n := 1; ; n++ {
		head, err := client.Peek(n)
		if errors.Is(err, bufio.ErrBufferFull) {
			return httpProtocol, nil
		} else if err != nil {
			if n > 1 && errors.Is(err, io.EOF) {
				return otherProtocol, nil
			}
			return otherProtocol, err
		}
		switch c := head[n-1]; {
		case n == 1 && c == tlsHandshake:
			return tlsProtocol, nil
		case c == '\n' && sawMethod:
			if bytes.Contains(bytes.ToUpper(head), []byte("HTTP/")) {
				return httpProtocol, nil
			}
			return otherProtocol, nil
		case c == ' ' || c == '\t' || c == '\r' || c == '\n':
			sawSpace = sawMethod
		case sawSpace:
		case httpguts.IsTokenRune(rune(c)):
			sawMethod = true
		default:
			return otherProtocol, nil
		}
	}
}

// readServerName reads a ClientHello, however it is cut into records, and
// returns its server name, if any, with the bytes that it took.
func readServerName(client io.Reader) (name string, consumed []byte) {
	var seen bytes.Buffer
	conn := readOnlyConn{reader: io.TeeReader(io.LimitReader(client, maxHead), &seen)}
	_ = tls.Server(conn, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name = hello.ServerName
		return nil, errors.ErrUnsupported // the handshake has gone far enough
	}}).Handshake()
	return name, seen.Bytes()
}

// readOnlyConn is as much of a connection as a failing handshake uses.
type readOnlyConn struct {
	net.Conn
	reader io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (readOnlyConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

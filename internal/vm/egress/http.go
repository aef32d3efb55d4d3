package egress

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
)

var errLateUpgrade = errors.New("only a connection's first request may switch protocols")

// forwardRequests checks every request of a connection, since each has its own
// Host. It writes them anew, so that the server cannot find a request where we
// saw a body.
func (in *inspector) forwardRequests() error {
	for first := true; ; first = false {
		request, err := in.readRequest()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		// Inside HTTP/2, requests would name hosts unseen.
		if strings.Contains(strings.ToLower(strings.Join(request.Header.Values("Upgrade"), ",")), "h2") {
			request.Header.Del("Upgrade")
		}
		upgrade := request.Header.Get("Upgrade") != ""
		if upgrade && !first {
			// We could not tell its reply from earlier ones. Clients try again
			// on a new connection when a reused one ends.
			return errLateUpgrade
		}
		if err := in.writeRequest(request); err != nil {
			return err
		}
		if upgrade && <-in.switched {
			_, err := io.Copy(in.up.conn, in.client)
			return err
		}
	}
}

func (in *inspector) readRequest() (*http.Request, error) {
	in.limit.N = maxHead
	defer func() { in.limit.N = math.MaxInt64 }()
	if _, err := in.client.Peek(1); err != nil {
		return nil, err
	}
	request, err := http.ReadRequest(in.client)
	if err != nil || request.ProtoMajor != 1 || request.Method == http.MethodConnect {
		return nil, in.refuse("http", in.permit.name, "not an HTTP/1 request whose Host can be checked")
	}
	if in.up.webProxy != nil && request.Method == http.MethodTrace {
		return nil, in.refuse("http", in.permit.name, "TRACE could echo the credentials of the host's proxy")
	}
	if !in.permit.byName {
		return request, nil
	}
	host := (&url.URL{Host: request.Host}).Hostname()
	if !in.allows(host) {
		return nil, in.refuse("http", request.Host, "the HTTP Host is not one that opened this address")
	}
	return request, in.note("http", host)
}

func (in *inspector) writeRequest(request *http.Request) error {
	target := request.RequestURI
	if !strings.HasPrefix(target, "/") && target != "*" {
		target = (&url.URL{Path: request.URL.Path, RawPath: request.URL.RawPath, RawQuery: request.URL.RawQuery}).RequestURI()
	}
	if in.up.webProxy != nil {
		// The proxy goes where the decision says, whatever the request names.
		request.Host = strings.TrimSuffix(in.permit.hostPort(in.permit.port), ":80")
		target = "http://" + request.Host + strings.TrimPrefix(target, "*")
		setProxyCredentials(request.Header, in.up.webProxy)
	}
	chunked := len(request.TransferEncoding) > 0
	var head bytes.Buffer
	fmt.Fprintf(&head, "%s %s %s\r\nHost: %s\r\n", request.Method, target, request.Proto, request.Host)
	if chunked {
		head.WriteString("Transfer-Encoding: chunked\r\n")
	}
	if err := writeFields(in.up.conn, &head, request.Header); err != nil {
		return err
	}
	if !chunked {
		_, err := io.Copy(in.up.conn, request.Body)
		return err
	}
	if _, err := io.Copy(httputil.NewChunkedWriter(in.up.conn), request.Body); err != nil {
		return err
	}
	request.Trailer.Del("Host")
	return writeFields(in.up.conn, bytes.NewBufferString("0\r\n"), request.Trailer)
}

// writeFields sends head, fields and the empty line after them in one piece.
func writeFields(w io.Writer, head *bytes.Buffer, fields http.Header) error {
	if err := fields.Write(head); err != nil {
		return err
	}
	head.WriteString("\r\n")
	_, err := head.WriteTo(w)
	return err
}

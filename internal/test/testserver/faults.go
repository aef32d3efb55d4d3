package testserver

import (
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// Fault is something that a proxy does to one request.
type Fault string

// The faults.
const (
	None           Fault = ""
	Reset          Fault = "reset"        // closes the connection; the server hears nothing
	LostReply      Fault = "lost reply"   // closes it after the server has acted
	Stall          Fault = "stall"        // never answers
	StallBody      Fault = "stalled body" // falls silent halfway through the answer
	Throttle       Fault = "429"
	Internal       Fault = "500"
	BadGateway     Fault = "502"
	Unavailable    Fault = "503"
	GatewayTimeout Fault = "504"
	Deny           Fault = "403"
	Truncate       Fault = "truncated body" // closes the connection halfway through the answer
	Alter          Fault = "altered body"   // flips a bit halfway through the answer
	IgnoreRange    Fault = "ignored range"
	DropWrite      Fault = "dropped write"  // acknowledges a PUT, and does not pass it on
	AlterUpload    Fault = "altered upload" // flips a bit in what is sent, if a digest covers it
	Expire         Fault = "expired"        // the request's token, signed URL or S3 session has run out
)

// Weather is the faults that no job may turn into damage.
func Weather() []Fault {
	return []Fault{
		Reset, LostReply, Stall, StallBody, Throttle, Internal, BadGateway, Unavailable, GatewayTimeout,
		Truncate, Alter, AlterUpload, IgnoreRange, Expire,
	}
}

// Seeded gives a share of requests one of kinds, by a sequence that seed fixes.
func Seeded(seed uint64, share float64, kinds ...Fault) func(*http.Request) Fault {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 0))
	return func(*http.Request) Fault {
		mu.Lock()
		defer mu.Unlock()
		if random.Float64() >= share {
			return None
		}
		return kinds[random.IntN(len(kinds))]
	}
}

// Sequence gives the requests that match the faults in turn, and then none. A
// nil match takes every request.
func Sequence(match func(*http.Request) bool, faults ...Fault) func(*http.Request) Fault {
	var mu sync.Mutex
	return func(r *http.Request) (fault Fault) {
		mu.Lock()
		defer mu.Unlock()
		if len(faults) > 0 && (match == nil || match(r)) {
			fault, faults = faults[0], faults[1:]
		}
		return fault
	}
}

func (p *ProxyServer) serve(w http.ResponseWriter, r *http.Request, upstream http.Handler, fault Fault) {
	switch fault {
	case Reset:
		panic(http.ErrAbortHandler)
	case LostReply:
		upstream.ServeHTTP(httptest.NewRecorder(), r)
		panic(http.ErrAbortHandler)
	case Stall:
		discardBody(r)
		p.hang(r)
	case Throttle, Internal, BadGateway, Unavailable, GatewayTimeout, Deny:
		status, _ := strconv.Atoi(string(fault))
		http.Error(w, "injected fault", status)
		return
	case DropWrite:
		if r.Method == http.MethodPut {
			discardBody(r)
			return
		}
	case AlterUpload:
		alterUpload(r)
	case Expire:
		if strings.HasPrefix(r.Header.Get("Authorization"), "AWS4") {
			http.Error(w, "<Error><Code>ExpiredToken</Code></Error>", http.StatusBadRequest)
			return
		}
		expire(r)
	case IgnoreRange:
		r.Header.Del("Range")
	case StallBody, Truncate, Alter:
		w = &spoiler{ResponseWriter: w, fault: fault, hang: func() { p.hang(r) }}
	}
	upstream.ServeHTTP(w, r)
}

// alterUpload spares a registry's tags: the protocol has no digest for what is put under one.
func alterUpload(r *http.Request) {
	if _, name, ok := strings.Cut(r.URL.Path, "/manifests/"); ok && strings.HasPrefix(r.URL.Path, "/v2/") && !strings.Contains(name, ":") {
		return
	}
	if body := peekBody(r); len(body) > 0 {
		body[len(body)/2] ^= 1
	}
}

// expire swaps the request's grant for one that the registry no longer knows.
func expire(r *http.Request) {
	if strings.HasPrefix(r.Header.Get("Authorization"), "Bearer ") {
		r.Header.Set("Authorization", "Bearer expired")
	}
	if r.URL.Query().Has("signature") {
		r.URL.RawQuery = "signature=expired"
	}
}

func discardBody(r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body) // a client that has gone is no concern
}

// hang waits until the client gives up.
func (p *ProxyServer) hang(r *http.Request) {
	select {
	case <-r.Context().Done():
	case <-p.closing:
	}
	panic(http.ErrAbortHandler)
}

// spoiler applies a fault in the middle of an answer's body.
type spoiler struct {
	http.ResponseWriter
	fault   Fault
	hang    func()
	written int
}

func (s *spoiler) Write(p []byte) (int, error) {
	size, err := strconv.Atoi(s.Header().Get("Content-Length"))
	if err != nil {
		size = len(p)
	}
	middle := size/2 - s.written
	s.written += len(p)
	if middle < 0 || middle >= len(p) {
		return s.ResponseWriter.Write(p)
	}
	if s.fault == Alter {
		p = slices.Clone(p)
		p[middle] ^= 1
		return s.ResponseWriter.Write(p)
	}
	if _, err := s.ResponseWriter.Write(p[:middle]); err == nil && http.NewResponseController(s.ResponseWriter).Flush() == nil && s.fault == StallBody {
		s.hang()
	}
	panic(http.ErrAbortHandler)
}

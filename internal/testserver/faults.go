package testserver

import (
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
)

// Fault is something that a proxy does to one request.
type Fault string

// The faults.
const (
	None        Fault = ""
	Reset       Fault = "reset"        // closes the connection; the server hears nothing
	LostReply   Fault = "lost reply"   // closes it after the server has acted
	Stall       Fault = "stall"        // never answers
	StallBody   Fault = "stalled body" // falls silent halfway through the answer
	Throttle    Fault = "429"
	Unavailable Fault = "503"
	Deny        Fault = "403"
	Truncate    Fault = "truncated body" // closes the connection halfway through the answer
	Alter       Fault = "altered body"   // flips a bit halfway through the answer
	IgnoreRange Fault = "ignored range"
	DropWrite   Fault = "dropped write" // acknowledges a PUT, and does not pass it on
)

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

func (p *ProxyServer) serve(w http.ResponseWriter, r *http.Request, fault Fault) {
	switch fault {
	case Reset:
		panic(http.ErrAbortHandler)
	case LostReply:
		p.upstream.ServeHTTP(httptest.NewRecorder(), r)
		panic(http.ErrAbortHandler)
	case Stall:
		discardBody(r)
		p.hang(r)
	case Throttle, Unavailable, Deny:
		status, _ := strconv.Atoi(string(fault))
		http.Error(w, "injected fault", status)
		return
	case DropWrite:
		if r.Method == http.MethodPut {
			discardBody(r)
			return
		}
	case IgnoreRange:
		r.Header.Del("Range")
	case StallBody, Truncate, Alter:
		w = &spoiler{ResponseWriter: w, fault: fault, hang: func() { p.hang(r) }}
	}
	p.upstream.ServeHTTP(w, r)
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

package gate

import (
	"container/list"
	"net"
	"net/http"
	"sync"
)

// maxWaiting is how many connections may be open with no request under way.
const maxWaiting = 4096

// waiting closes the connection that has gone longest without a request when there
// are too many, so those who hold them open never keep a newcomer out.
type waiting struct {
	limit int

	mu     sync.Mutex
	order  list.List
	places map[net.Conn]*list.Element
}

func newWaiting(limit int) *waiting {
	return &waiting{limit: limit, places: map[net.Conn]*list.Element{}}
}

// track is an http.Server's ConnState.
func (w *waiting) track(conn net.Conn, state http.ConnState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.remove(conn)
	if state == http.StateNew || state == http.StateIdle {
		w.places[conn] = w.order.PushBack(conn)
	}
	if w.order.Len() > w.limit {
		oldest := w.order.Front().Value.(net.Conn)
		w.remove(oldest)
		go oldest.Close() // with TLS, that writes
	}
}

func (w *waiting) remove(conn net.Conn) {
	if place := w.places[conn]; place != nil {
		w.order.Remove(place)
		delete(w.places, conn)
	}
}

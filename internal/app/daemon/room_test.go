package daemon

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/sbxkit/sbxkit/host"
)

func TestNoRoomAsksForARetry(t *testing.T) {
	w := httptest.NewRecorder()
	newHandler([]route{{"/", func(http.ResponseWriter, *http.Request) error { return host.ErrNoRoom }}}).ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", nil))
	if w.Code != http.StatusTooManyRequests || w.Header().Get("Retry-After") == "" {
		t.Errorf("%d %v", w.Code, w.Header())
	}
}

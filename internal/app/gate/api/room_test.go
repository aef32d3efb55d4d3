package api

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

func TestNoRoomAsksForARetryAndNamesNoPath(t *testing.T) {
	w := httptest.NewRecorder()
	Fail(w, httptest.NewRequest(http.MethodPost, "/", nil), &errkind.NoRoom{Resource: "disk", Detail: "free space in /operator"})
	body := w.Body.String()
	if w.Code != http.StatusTooManyRequests || w.Header().Get("Retry-After") == "" || !strings.Contains(body, "disk") || strings.Contains(body, "operator") {
		t.Errorf("%d %v %s", w.Code, w.Header(), body)
	}
}

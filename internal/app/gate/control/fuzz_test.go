package control

import (
	"net/url"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
)

// FuzzMetadataFilter encodes a pair as the SDKs do, and must then find it.
func FuzzMetadataFilter(f *testing.F) {
	f.Add("a&b=c", "100% +é", "state=paused,running&startedAfter=2030-01-01T00:00:00Z&metadata=%25")
	f.Fuzz(func(t *testing.T, key, value, other string) {
		query, _ := url.ParseQuery(other)
		_, _ = parseFilter(query)
		var box service.Sandbox
		box.Metadata = map[string]string{key: value}
		filter, err := parseFilter(url.Values{"metadata": {url.Values{url.PathEscape(key): {url.PathEscape(value)}}.Encode()}})
		if err != nil || !filter.match(box) || filter.match(service.Sandbox{}) {
			t.Errorf("got %+v, %v", filter, err)
		}
	})
}

func FuzzCreateRequest(f *testing.F) {
	f.Add([]byte(`{"timeout": 2147483647, "allow_internet_access": false, "network": {"denyOut": ["::/0"], "rules": {"a": [{}]}, "maskRequestHost": "a:${PORT}"}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		request := newCreateRequest()
		if api.Unmarshal(body, &request) != nil {
			return
		}
		spec, err := request.spec()
		if err == nil && (spec.Timeout.Seconds() != float64(request.Timeout) || !request.Internet && len(spec.Network.Deny) == 0) {
			t.Errorf("got %+v", spec)
		}
	})
}

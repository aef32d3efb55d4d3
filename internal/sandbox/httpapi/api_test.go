package httpapi

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/sandbox"

	"github.com/sbxkit/sbxkit/host"
)

func TestEveryOptionCrossesTheSocket(t *testing.T) {
	sent := host.StartOptions{
		Lazy: true, NoFill: true, Env: []string{"A=b"}, User: "u", Workdir: "w", Ports: []host.Port{{Address: ":1", Guest: 2}},
		Allow: []string{"*"}, AuditLog: "/log", Project: "/src", ProjectWritable: true, AllowHome: true,
		State: "s", StateSize: 1 << 40, TTL: 90*time.Minute + time.Microsecond,
		Inject: []sandbox.Injection{{Host: "h", Header: "H", From: host.Secret{Value: []byte("v")}}},
		OnTTL:  "pause", Name: "n", Labels: map[string]string{"k": "v"},
		Secrets: []host.Secret{
			{ID: "binary", Value: []byte{0xff, 0}},
			{ID: "empty", Value: []byte{}},
			{ID: "renewed", Command: "token", TTL: time.Minute, Dir: "/", Environ: []string{"C=d"}},
		},
	}
	for field, value := range reflect.ValueOf(sent).Fields() {
		if value.IsZero() && field.Tag.Get("json") != "-" {
			t.Errorf("set %s in this test", field.Name)
		}
	}
	encoded, _ := json.Marshal(Claim{Template: "a:b", Options: NewOptions(sent)})
	var claim Claim
	if err := json.Unmarshal(encoded, &claim); err != nil {
		t.Fatal(err)
	}
	if received, err := claim.Decode(); err != nil || !reflect.DeepEqual(received, sent) {
		t.Errorf("%s became %+v: %v", encoded, received, err)
	}
}

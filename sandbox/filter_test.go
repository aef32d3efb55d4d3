package sandbox_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/sandbox"
)

func TestFilter(t *testing.T) {
	info := sandbox.Info{Name: "Web", Template: "s3://b/web:1", Digest: "sha256:0", State: sandbox.StatePaused, Labels: map[string]string{"team": "a=b", "bare": ""}}
	for terms, want := range map[string]bool{
		"": true, "label=team": true, "label=team=a=b": true, "label=team=a": false, "label=bare=": true, "label=none=": false,
		"label=team label=none": false, "State=Paused state=running": true, "state=running": false, "name=web": true, "name=we": false,
		"template=s3://b/web": true, "template=s3://b/web:1": true, "template=sha256:0": true, "template=s3://b/we": false, "template=s3": false,
		"name=web state=failed": false,
	} {
		if filter, err := sandbox.ParseFilter(strings.Fields(terms)...); err != nil || filter.Match(info) != want {
			t.Errorf("%q: want %v; %v", terms, want, err)
		}
	}
	for _, term := range []string{"", "label", "label=", "lable=a", "state=asleep"} {
		if _, err := sandbox.ParseFilter(term); !errors.Is(err, sandbox.ErrInvalidOption) {
			t.Errorf("%q: %v", term, err)
		}
	}
}

func TestNamesAndLabelsAreChecked(t *testing.T) {
	for _, bad := range []sandbox.StartOptions{
		{Name: "../x"}, {Name: "-x"}, {Name: "0123456789AB"}, {Name: "\u212a"}, {Name: strings.Repeat("n", 64)}, {OnTTL: "sleep"},
		{Labels: map[string]string{"": "x"}}, {Labels: map[string]string{"a": "\x1b[2J"}}, {Labels: map[string]string{"a": strings.Repeat("x", 16<<10)}},
	} {
		if _, err := bad.Bind(); !errors.Is(err, sandbox.ErrInvalidOption) {
			t.Errorf("%.200s: %v", fmt.Sprint(bad), err)
		}
	}
}

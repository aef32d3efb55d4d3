package sandbox

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestInjectionsAreReadAndChecked(t *testing.T) {
	t.Setenv("TOKEN", "\ufeffhunter2\r\n")
	t.Setenv("LINES", "hunter2\r\nX-Other: 1")
	t.Setenv("BLANK", "\n")
	bind := func(flags ...string) (o StartOptions, _ error) {
		for _, flag := range flags {
			i, err := ParseInjection(flag)
			if err != nil {
				return o, err
			}
			o.Inject = append(o.Inject, i)
		}
		return o.Bind()
	}
	o, err := bind("HOST=API.Example.com., header=authorization,env=TOKEN,prefix= Bearer ", `host=*.example.com:8443,header=X,"prefix=a, b=",env=TOKEN`)
	if err != nil || o.Inject[0].Prefix != " Bearer " || o.Inject[1].Prefix != "a, b=" || strings.Contains(fmt.Sprintf("%+v %#v", o, o), "hunter2") {
		t.Errorf("got %+v, %v", o, err)
	}
	const rest = ",header=X,env=TOKEN"
	for want, flags := range map[string][]string{
		"exactly one source": {"host=a.test,header=X"},
		"not known":          {"host=a.test,header=X,value=hunter2"},
		"it is a URL":        {"host=https://a.test" + rest},
		"a server's name":    {"host=203.0.113.7" + rest},
		"or *.SUFFIX":        {"host=*" + rest},
		"one port at a time": {"host=host.sbx.internal" + rest},
		"only a header's":    {"host=a.test,header=Authorization: hunter2,env=TOKEN"},
		"HTTP itself":        {"host=a.test,header=host,env=TOKEN"},
		"line break":         {"host=a.test,header=X,env=LINES"},
		"is empty":           {"host=a.test,header=X,env=BLANK"},
		"is not set":         {"host=a.test,header=X,env=hunter2"},
		"given twice":        {"host=a.test" + rest, "host=A.test:443,header=x,env=TOKEN"},
	} {
		if _, err := bind(flags...); !errors.Is(err, ErrInvalidOption) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want %q and no value", flags, err, want)
		}
	}
}

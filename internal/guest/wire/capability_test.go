package wire

import (
	"errors"
	"io/fs"
	"reflect"
	"slices"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

func TestEachNewFieldOfAnExecNeedsACapability(t *testing.T) {
	released := Exec{Argv: []string{"a"}, Env: []string{"b=c"}, User: "d", Dir: "e", Stdin: true, Terminal: true, KeepRunning: true}
	if needs := Needs(Request(OpExec, &released)); !slices.Equal(needs, []string{"exec"}) {
		t.Errorf("the released fields need %q", needs)
	}
	const firstNew = 8
	seen := map[string]bool{}
	for i := firstNew; i < reflect.TypeFor[Exec]().NumField(); i++ {
		var e Exec
		switch field := reflect.ValueOf(&e).Elem().Field(i); field.Kind() {
		case reflect.Bool:
			field.SetBool(true)
		case reflect.String:
			field.SetString("x")
		default:
			field.SetInt(1)
		}
		needs := Needs(Request(OpExec, &e))
		if len(needs) != 2 || seen[needs[1]] || !slices.Contains(Capabilities(), needs[1]) {
			t.Fatalf("%+v needs %q", e, needs)
		}
		seen[needs[1]] = true
	}
}

func TestDefaultsOfAPath(t *testing.T) {
	for _, c := range [][2]PathRequest{
		{{Path: "a", To: "~/b"}, {Path: "/w/a", To: "~/b", User: "u"}},
		{{Path: "~a", User: "v"}, {Path: "/w/~a", User: "v"}},
		{{}, {User: "u"}}, // or a removal would take the working directory
	} {
		request, err := WithDefaults(Request(OpMove, &c[0]), nil, "u", "/w")
		var got PathRequest
		if err = errors.Join(err, Decode(request[1:], &got)); err != nil || !cmp.Equal(got, c[1]) {
			t.Errorf("%+v became %+v, %v", c[0], got, err)
		}
	}
}

func TestAFailureKeepsItsKind(t *testing.T) {
	for failure, want := range map[*Failure]error{
		NewFailure(Invalidf("no")):                              errkind.ErrInvalid,
		NewFailure(syscall.ENOENT):                              fs.ErrNotExist,
		{Message: `user "x" is not in the image's /etc/passwd`}: errkind.ErrInvalid, // from the first release
		{Errno: uint32(syscall.ENOTDIR)}:                        errkind.ErrInvalid,
		{Errno: uint32(syscall.EIO), Kind: "a later kind"}:      syscall.EIO,
	} {
		got := new(Failure)
		if err := Decode(Encode(failure), got); err != nil || !errors.Is(got, want) || errors.Is(got, errkind.ErrInvalid) != errors.Is(want, errkind.ErrInvalid) {
			t.Errorf("%#v is not just %v", got, want)
		}
	}
}

package secret

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

const value = "s3cr3t-value"

func TestParse(t *testing.T) {
	t.Setenv("SET_HERE", value)
	for flag, want := range map[string]Spec{
		"id=a,src=/x y":                   {ID: "a", File: "/x y"},
		"ID=a, Source=f\r\n":              {ID: "a", File: "f"},
		"env=TOKEN,id=a,ttl=5 min":        {ID: "a", Env: "TOKEN", TTL: 5 * time.Minute},
		`id=a,cmd=echo "x=y"`:             {ID: "a", Command: `echo "x=y"`},
		`id=a,"cmd=cut -d, -f1 f",ttl=1h`: {ID: "a", Command: "cut -d, -f1 f", TTL: time.Hour},
		"id=SET_HERE":                     {ID: "SET_HERE", Env: "SET_HERE"},
		"id=SET_HERE,type=file":           {ID: "SET_HERE", File: "SET_HERE"},
		"id=.npmrc":                       {ID: ".npmrc", File: ".npmrc"},
		"type=env,id=a,src=TOKEN":         {ID: "a", Env: "TOKEN"},
	} {
		if got, err := Parse(flag); err != nil || !reflect.DeepEqual(got, want) {
			encoded, _ := json.Marshal(got)
			t.Errorf("%q: got %s, %v", flag, encoded, err)
		}
	}
}

func TestErrorsNameTheFixAndNeverTheValue(t *testing.T) {
	t.Chdir(t.TempDir())
	for flag, want := range map[string]string{
		"":                      "one line",
		"src=f":                 "no id",
		"id=../a,src=f":         "not a file name",
		"id=..,src=f":           "not a file name",
		"id=a,src=f,env=B":      "exactly one source",
		"id=a,src=f,id=b":       "twice",
		"id=a,src=":             "is empty",
		"id=a,src=f,ttl=60":     "no unit",
		"id=a,src=f,ttl=1ms":    "too short",
		"id=a,value=" + value:   "not known",
		"id=a," + value:         "not known",
		"id=a,env=" + value:     "without a $",
		"id=a,src=missing":      "no such file",
		"id=a,src=/dev/zero":    "larger than",
		"id=a,cmd=yes":          "larger than",
		"id=a,cmd=true":         "printed nothing",
		"id=a,cmd=no-such-tool": "not found",
		"id=a,cmd=echo " + value + " | tee /dev/stderr; exit 3": "exit status 3",
	} {
		spec, err := Parse(flag)
		if err == nil {
			_, err = spec.Fetch(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), value) {
			t.Errorf("%q: got %v, want %q", flag, err, want)
		}
	}
	spec := Spec{ID: "a", Command: value, Value: []byte(value), Environ: []string{value}}
	if got := fmt.Sprintf("%v %+v %#v", spec, &spec, spec); got != "secret a secret a secret a" {
		t.Errorf("a Spec prints as %q", got)
	}
}

func TestABoundSpecWorksInAnotherProcess(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"token": value + "\r\n", "empty": "", "my $tool": "#!/bin/sh\nprintf %s \"$TOKEN\"; cat token"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	for flag, want := range map[string]string{
		"id=a,env=TOKEN":           value,
		"id=a,src=token":           value + "\r\n",
		"id=a,src=~/token,ttl=1h":  value + "\r\n",
		"id=a,src=token,ttl=1h":    value + "\r\n",
		"id=a,src=empty":           "",
		"id=a,cmd=./my $tool":      value + value + "\r\n",
		"id=a,cmd=echo $TOKEN|cat": value + "\n",
	} {
		t.Chdir(dir)
		t.Setenv("TOKEN", value)
		t.Setenv("HOME", dir)
		spec, _ := Parse(flag)
		bound, err := spec.Bind()
		if err != nil {
			t.Fatalf("%q: %v", flag, err)
		}
		encoded, _ := json.Marshal(bound)

		t.Chdir("/")
		t.Setenv("TOKEN", "other")
		t.Setenv("HOME", "/")
		var received Spec
		if err := json.Unmarshal(encoded, &received); err != nil {
			t.Fatal(err)
		}
		received, _ = received.Bind()
		if got, err := received.Fetch(t.Context()); err != nil || string(got) != want {
			t.Errorf("%q: got %q, %v", flag, got, err)
		}
	}
}

func TestFetchEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := (Spec{ID: "a", Command: "echo part; sleep 600 & wait"}).Fetch(ctx); err == nil {
		t.Error("part of a value was accepted")
	}
}

func FuzzParse(f *testing.F) {
	f.Add(`id=a,"cmd=cut -d, -f1 f",ttl=1h`)
	f.Add("type=env,id=a,src=TOKEN")
	f.Fuzz(func(t *testing.T, flag string) {
		if spec, err := Parse(flag); err == nil && filepath.Dir(filepath.Join("/run/secrets", spec.ID)) != "/run/secrets" {
			t.Fatalf("id %q leaves its directory", spec.ID)
		}
	})
}

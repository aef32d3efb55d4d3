package redact_test

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/base/redact"
)

func TestMaskString(t *testing.T) {
	set := redact.New(map[string][]byte{
		"token": []byte("tok-12345\n"),
		"next":  []byte("12345-more"),
		"key":   []byte("first line\r\nsecond line\r\n"),
		"pin":   []byte("979"),
		"empty": nil,
	})
	for text, want := range map[string]string{
		"a tok-12345 b":                 "a **** b",
		"tok-12345-more!":               "****!",
		"> first line\n> second line\n": "> ****\n> ****\n",
		"pin 979":                       "pin ****",
		"ends in tok-1":                 "ends in tok-1",
	} {
		if got := set.MaskString(text); got != want {
			t.Errorf("MaskString(%q) = %q, want %q", text, got, want)
		}
	}
	if got := set.TooShort(); !slices.Equal(got, []string{"pin"}) {
		t.Errorf("TooShort() = %q, want pin", got)
	}
}

func TestMaskerDoesNotDelayOrdinaryOutput(t *testing.T) {
	var out strings.Builder
	m := redact.New(map[string][]byte{"a": []byte("tok-12345")}).Mask(&out)
	if _, err := io.WriteString(m, "prompt> tok"); err != nil || out.String() != "prompt> " {
		t.Errorf("passed on %q, %v; want all but the possible start of the secret", out.String(), err)
	}
}

func TestWriteBoundariesDoNotMatter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		secret := rapid.StringMatching(`[ab]{6,9}`).Draw(t, "secret")
		writes := rapid.SliceOf(rapid.StringMatching(`[ab]{0,14}`)).Draw(t, "writes")
		whole := strings.Join(writes, "")
		set := redact.New(map[string][]byte{"id": []byte(secret)})

		var out strings.Builder
		var found error
		masker, scanner := set.Mask(&out), set.Scanner()
		for _, w := range writes {
			_, _ = io.WriteString(masker, w)
			if found == nil {
				_, found = io.WriteString(scanner, w)
			}
		}
		masker.Close()

		if _, leaked := errors.AsType[*redact.LeakError](found); leaked != strings.Contains(whole, secret) {
			t.Fatalf("the scanner said %v of %q", found, whole)
		}
		if got := out.String(); got != set.MaskString(whole) || strings.Contains(got, secret) {
			t.Fatalf("%q was masked as %q", whole, got)
		}
	})
}

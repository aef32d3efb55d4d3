package jsonlimit

import (
	"strings"
	"testing"
)

func TestOnlyValuesCount(t *testing.T) {
	many := strings.Repeat("0,", maxValues)
	for name, c := range map[string]struct {
		text    string
		refused bool
	}{
		"at the limit":               {"[" + many[2:] + "0]", false},
		"past it":                    {"[" + many + "0]", true},
		"in a string":                {`["` + many + `"]`, false},
		"after an escaped quote":     {`["\"` + many + `"]`, false},
		"after an escaped backslash": {`["\\",` + many + `0]`, true},
	} {
		if err := Check([]byte(c.text)); (err != nil) != c.refused {
			t.Errorf("%s: %v", name, err)
		}
	}
}

package yamlfile

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Value decodes a single value with parse.
func Value[T any](dst *T, parse func(string) (T, error)) Decoder {
	return func(n Node) error {
		text, err := n.Text()
		if err == nil {
			*dst, err = parse(text)
		}
		return err
	}
}

// String decodes a single value, without the spaces around it.
func String(dst *string) Decoder {
	return Value(dst, func(s string) (string, error) { return strings.TrimSpace(s), nil })
}

// Strings decodes a list of values, or a single one.
func Strings(dst *[]string) Decoder { return List(dst, String) }

// List decodes a list, each item by the Decoder that item returns for it.
func List[T any](dst *[]T, item func(*T) Decoder) Decoder {
	return func(n Node) error {
		return n.Items(func(n Node) error {
			var value T
			err := item(&value)(n)
			*dst = append(*dst, value)
			return err
		})
	}
}

// StringMap decodes a mapping of any keys to single values.
func StringMap(dst *map[string]string) Decoder {
	return func(n Node) error {
		*dst = map[string]string{}
		return n.Pairs(func(key string, value Node) (err error) {
			(*dst)[key], err = value.Text()
			return err
		})
	}
}

// Int decodes a whole number from least to most.
func Int(dst *int, least, most int) Decoder {
	return Value(dst, func(s string) (int, error) {
		n, err := strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(s), ".0"))
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("%q is not a whole number from %d to %d", s, least, most)
		}
		return n, nil
	})
}

// Bool decodes true, false, yes, no, on or off.
func Bool(dst *bool) Decoder {
	return Value(dst, func(s string) (bool, error) {
		switch strings.ToLower(strings.TrimSpace(s)) {
		case "true", "yes", "on":
			return true, nil
		case "false", "no", "off":
			return false, nil
		}
		return false, fmt.Errorf("%q is neither true nor false", s)
	})
}

// Size decodes a size such as 2GiB.
func Size(dst *int64) Decoder { return Value(dst, units.ParseSize) }

// Duration decodes a duration such as 90s or 7d.
func Duration(dst *time.Duration) Decoder { return Value(dst, units.ParseDuration) }

// Then runs check once the value has been decoded. Its error gets the value's place.
func (d Decoder) Then(check func() error) Decoder {
	return func(n Node) error {
		if err := d(n); err != nil {
			return err
		}
		return check()
	}
}

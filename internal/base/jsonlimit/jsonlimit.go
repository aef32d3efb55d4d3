// Package jsonlimit bounds what decoding a stranger's JSON can cost. A limit on
// its bytes is not enough, since the three of "{}," become a struct of a hundred.
package jsonlimit

import "fmt"

// maxValues is ten times what an image of a thousand layers needs.
const maxValues = 1 << 17

// Check refuses a document with too many values. It does not validate it.
func Check(data []byte) error {
	values, quoted := 0, false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case !quoted && (c == ',' || c == '[' || c == '{'):
			values++
		}
	}
	if values > maxValues {
		return fmt.Errorf("it has %d JSON values, and the limit is %d", values, maxValues)
	}
	return nil
}

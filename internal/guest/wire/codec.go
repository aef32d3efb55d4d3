// Package wire is the protocol between a host and the agent in its guest: one
// channel carries many streams, and each stream serves one request.
//
// Agents are frozen into snapshots, so the protocol only grows: operations and
// message kinds get new numbers, and a message gets new fields at its end.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Protocol is the version that this package speaks.
const Protocol = 1

// ErrProtocol marks bytes that break the protocol.
var ErrProtocol = errors.New("guest protocol violation")

// Record is a message that lists its fields to a codec, in order. The encoding
// uses no reflection, whose code an emulator would translate after each
// restore, and keeps strings that are not UTF-8.
type Record interface {
	fields(c *codec)
}

// Encode returns r's bytes.
func Encode(r Record) []byte {
	c := codec{encoding: true}
	r.fields(&c)
	return c.buf
}

// Decode fills r from data. Fields that data lacks stay zero, and those that r
// lacks are skipped.
func Decode(data []byte, r Record) error {
	c := codec{buf: data}
	r.fields(&c)
	if c.broken {
		return fmt.Errorf("%w: malformed %T", ErrProtocol, r)
	}
	return nil
}

// maxListLength keeps a few bytes from claiming a great deal of memory.
const maxListLength = 1 << 16

type codec struct {
	buf      []byte
	encoding bool
	broken   bool
}

func (c *codec) fail() { c.broken, c.buf = true, nil }

func number[T ~int | ~int64 | ~uint32 | ~uint8](c *codec, v *T) {
	if c.encoding {
		c.buf = binary.AppendVarint(c.buf, int64(*v))
		return
	}
	if len(c.buf) == 0 {
		return
	}
	n, size := binary.Varint(c.buf)
	if size <= 0 || int64(T(n)) != n {
		c.fail()
		return
	}
	*v, c.buf = T(n), c.buf[size:]
}

func flag(c *codec, v *bool) {
	var n uint8
	if *v {
		n = 1
	}
	number(c, &n)
	if !c.encoding {
		*v = n != 0
	}
}

func text[T ~string | ~[]byte](c *codec, v *T) {
	n := len(*v)
	number(c, &n)
	switch {
	case c.encoding:
		c.buf = append(c.buf, *v...)
	case n < 0 || n > len(c.buf):
		c.fail()
	case n > 0:
		*v, c.buf = T(c.buf[:n:n]), c.buf[n:]
	}
}

func list[T any](c *codec, v *[]T, item func(*codec, *T)) {
	n := len(*v)
	number(c, &n)
	if !c.encoding {
		if n < 0 || n > len(c.buf) || n > maxListLength {
			c.fail()
			return
		}
		if n > 0 {
			*v = make([]T, n)
		}
	}
	for i := range *v {
		item(c, &(*v)[i])
	}
}

// nested frames a record by its length, so that it too can grow.
func nested[T any, P interface {
	*T
	Record
}](c *codec, v *T) {
	var data []byte
	if c.encoding {
		data = Encode(P(v))
	}
	text(c, &data)
	if !c.encoding && Decode(data, P(v)) != nil {
		c.fail()
	}
}

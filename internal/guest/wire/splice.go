package wire

import (
	"errors"
	"io"
	"sync"
)

// Splice copies between a and b until both directions have ended, then closes both.
func Splice(a, b Conn) {
	var wg sync.WaitGroup
	wg.Go(func() { forward(a, b) })
	forward(b, a)
	wg.Wait()
	_, _ = a.Close(), b.Close() // nothing is left to lose
}

// forward has no errors to report: each end sees its own connection fail.
func forward(dst, src Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := src.Read(buf)
		if n > 0 {
			if _, err := dst.Write(buf[:n]); err != nil {
				return // dst's last words may still be on their way to src
			}
		}
		if errors.Is(err, io.EOF) {
			_ = dst.CloseWrite()
			return
		}
		if err != nil {
			_ = dst.Close()
			return
		}
	}
}

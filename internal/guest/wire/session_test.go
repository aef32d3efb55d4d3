package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"
)

// connected returns a host's session whose agent serves each stream with serve.
func connected(t *testing.T, serve func(*Stream, []byte)) *Session {
	near, far := net.Pipe()
	host, agent := NewSession(near), NewSession(far)
	go host.Serve(nil)                                                       //nolint:errcheck // streams report it
	go agent.Serve(func(s *Stream, request []byte) { go serve(s, request) }) //nolint:errcheck // as above
	t.Cleanup(func() { _ = host.Close() })
	return host
}

func TestStreamsAreIndependent(t *testing.T) {
	host := connected(t, func(s *Stream, request []byte) {
		defer s.Close()
		if string(request) == "flood" {
			_, _ = s.Write(make([]byte, 10*window))
		}
		_, _ = io.Copy(s, s)
	})
	unread, err := host.Open(t.Context(), []byte("flood"))
	if err != nil {
		t.Fatal(err)
	}
	var group errgroup.Group
	for i := range 8 {
		group.Go(func() error {
			s, err := host.Open(t.Context(), nil)
			if err != nil {
				return err
			}
			sent := bytes.Repeat([]byte{byte(i), 1, 2}, window)
			group.Go(func() error {
				_, err := s.Write(sent)
				return errors.Join(err, s.CloseWrite())
			})
			if got, err := io.ReadAll(s); err != nil || !bytes.Equal(got, sent) {
				t.Errorf("stream %d: %d bytes of %d, %v", i, len(got), len(sent), err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	unread.mu.Lock()
	defer unread.mu.Unlock()
	if held := unread.received.Len(); held > window {
		t.Errorf("an unread stream holds %d bytes", held)
	}
}

// replay is a channel whose far end has said all that it will.
type replay struct {
	io.Reader
	io.Writer
}

func (replay) Close() error { return nil }

func frame(kind byte, id, value uint32, payload ...byte) []byte {
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte{kind}, id), value), payload...)
}

func TestSilencedStreamsWriteNothing(t *testing.T) {
	var sent bytes.Buffer
	host := NewSession(replay{Writer: &sent})
	s, _ := host.Open(t.Context(), nil)
	host.AbortStreams(nil)
	host.turn <- struct{}{} // the request has been written
	<-host.turn
	sent.Reset()
	_, err := s.Write([]byte("late"))
	if err == nil || s.CloseWrite() == nil || sent.Len() != 0 {
		t.Errorf("a write gave %v, and the channel got %q", err, sent.Bytes())
	}
}

func TestHostileFramesEndTheSession(t *testing.T) {
	full := frame(frameData, 1, maxFrameData, make([]byte, maxFrameData)...)
	for name, frames := range map[string][]byte{
		"a stream of the guest's": frame(frameOpen, 2, 0),
		"an unknown type":         frame(99, 1, 0),
		"a huge frame":            frame(frameData, 1, 1<<31),
		"data without credit":     bytes.Repeat(full, window/maxFrameData+1),
		"credit from nowhere":     frame(frameCredit, 1, 1),
	} {
		host := NewSession(replay{bytes.NewReader(frames), io.Discard})
		s, _ := host.Open(t.Context(), nil)
		served := host.Serve(nil)
		if _, read := io.ReadAll(s); !errors.Is(served, ErrProtocol) || !errors.Is(read, ErrProtocol) {
			t.Errorf("%s: the session gave %v, and its stream %v", name, served, read)
		}
	}
}

func FuzzSession(f *testing.F) {
	f.Add(append(frame(frameData, 1, 2, 'h', 'i'), frame(frameClose, 1, 0)...))
	f.Add(append(frame(frameEnd, 1, 0), frame(frameCredit, 1, 9)...))
	f.Fuzz(func(t *testing.T, frames []byte) {
		host := NewSession(replay{bytes.NewReader(frames), io.Discard})
		s, _ := host.Open(t.Context(), nil)
		if err := host.Serve(nil); !errors.Is(err, ErrClosed) && !errors.Is(err, ErrProtocol) {
			t.Errorf("the session ended with %v", err)
		}
		if got, _ := io.ReadAll(s); len(got) > min(window, len(frames)) {
			t.Errorf("%d bytes became %d", len(frames), len(got))
		}
	})
}

// Agents in stored templates decode these very bytes.
func TestEncodingIsFixed(t *testing.T) {
	exec := Exec{Argv: []string{"a", "\xff"}, User: "u", Terminal: true, Size: WindowSize{24, 80}}
	const want = "\x04" + "\x04\x02a\x02\xff" + "\x00" + "\x02u" + "\x00" + "\x00\x02" + "\x06\x30\xa0\x01" + "\x00"
	got := string(Request(OpExec, &exec))
	if later, ok := strings.CutPrefix(got, want); !ok || strings.Trim(later, "\x00") != "" {
		t.Errorf("got %q, want %q and then only empty fields", got, want)
	}
	var newer, older Exec
	if err := Decode([]byte(got[1:]+"\x02a later field"), &newer); err != nil || !cmp.Equal(newer, exec) {
		t.Errorf("with a later field: %+v, %v", newer, err)
	}
	if err := Decode([]byte(want[1:6]), &older); err != nil || !cmp.Equal(older, Exec{Argv: exec.Argv}) {
		t.Errorf("with the first field alone: %+v, %v", older, err)
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(Encode(&Entry{Path: "a", Size: 3, Xattrs: []Xattr{{"n", "v"}}}))
	f.Add(Encode(&Prepare{Mounts: []Mount{{Target: "/t", Data: []byte{1}}}, Remove: []string{"x"}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, pair := range [][2]Record{
			{&Entry{}, &Entry{}}, {&Info{}, &Info{}}, {&Exit{}, &Exit{}}, {&Account{}, &Account{}},
			{&Failure{}, &Failure{}}, {&Exec{}, &Exec{}}, {&Prepare{}, &Prepare{}}, {&Renew{}, &Renew{}},
			{&Setup{}, &Setup{}}, {&Export{}, &Export{}}, {&Import{}, &Import{}}, {&Dial{}, &Dial{}}, {&Lookup{}, &Lookup{}},
			{&Process{}, &Process{}}, {&Attach{}, &Attach{}}, {&Control{}, &Control{}}, {&Usage{}, &Usage{}},
			{&PathRequest{}, &PathRequest{}}, {&Event{}, &Event{}},
		} {
			if Decode(data, pair[0]) != nil {
				continue
			}
			if err := Decode(Encode(pair[0]), pair[1]); err != nil || !cmp.Equal(pair[0], pair[1]) {
				t.Errorf("%+v came back as %+v, %v", pair[0], pair[1], err)
			}
		}
	})
}

package guest_test

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func TestParseSignal(t *testing.T) {
	for text, want := range map[string]syscall.Signal{
		"SIGQUIT": 3, " term ": 15, "9": 9, "SIGRTMIN+3": 37, "rtmax-1": 63, "RTMIN": 34,
		"": 0, "0": 0, "65": 0, "-9": 0, "RTMAX+1": 0, "SIGNOPE": 0,
	} {
		if got, err := guest.ParseSignal(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
}

func TestListsAndReadsAreBounded(t *testing.T) {
	row := message(wire.KindEntry, wire.Encode(&wire.Process{Exec: wire.Exec{Argv: make([]string, 60_000)}}))
	if _, err := answering(bytes.Repeat(row, 100)).Processes(t.Context()); err == nil || !strings.Contains(err.Error(), "the list has more") {
		t.Errorf("a table that grows when it is decoded: %v", err)
	}
	var got bytes.Buffer
	reply := append(message(wire.KindData, []byte("more")), message(wire.KindDone, nil)...)
	if err := answering(reply).Read(t.Context(), wire.PathRequest{Path: "/a", Length: 3}, &got); err == nil || got.Len() > 3 {
		t.Errorf("asked for 3 bytes, and got %q, %v", &got, err)
	}
}

func TestAWatchRefusesBadEvents(t *testing.T) {
	for _, event := range []wire.Event{{Op: wire.Created, Path: "../a"}, {Op: wire.Written, Path: "/a"}, {Op: 99, Path: "a"}, {Path: "a"}} {
		reply := append(message(wire.KindStarted, nil), message(wire.KindEntry, wire.Encode(&event))...)
		w, err := answering(reply).Watch(t.Context(), wire.PathRequest{})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := w.Next(); !errors.Is(err, wire.ErrProtocol) {
			t.Errorf("%+v: got %v", event, err)
		}
		if _, err := w.Next(); errors.Is(err, io.EOF) {
			t.Error("a cut stream passes for the directory's removal")
		}
	}
}

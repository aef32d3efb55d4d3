package httpapi

import "github.com/sbxkit/sbxkit/sandbox"

// Spawned answers a request to start a detached command.
type Spawned struct {
	PID int `json:"pid"`
}

// Attach is the first value of an attach's request. Inputs may follow it.
type Attach struct {
	Replay    bool  `json:"replay,omitempty"`
	NoFollow  bool  `json:"noFollow,omitempty"`
	Stdin     bool  `json:"stdin,omitempty"`
	MaxOutput int64 `json:"maxOutput,omitempty"`
}

// Control is an Input for a process to which the client need not be attached.
type Control struct {
	Input
	Group bool `json:"group,omitempty"`
}

// WatchEvent is one line of a watch's response. The last has End or Error; one
// with nothing in it only shows that the connection is alive.
type WatchEvent struct {
	Event *sandbox.FileEvent `json:"event,omitempty"`
	End   bool               `json:"end,omitempty"`
	Error *Error             `json:"error,omitempty"`
}

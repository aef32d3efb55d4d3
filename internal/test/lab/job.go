// Package lab is what the two halves of scripts/lab say to each other: lab on
// the host, and labinit as PID 1 of the emulated machine.
package lab

import "time"

// HostTag names the host's filesystem in the lab.
const HostTag = "host"

// TempDir is on the lab's own disk.
const TempDir = "/lab/tmp"

// Job is the command to run. The host sends it as one line of JSON.
type Job struct {
	Argv []string
	Env  []string
	Dir  string
}

// Pulse is the longest that a lab which runs stays silent, apart from its load.
const Pulse = 10 * time.Second

// Event is a line of JSON from the lab: some output, nothing but a sign of life, or at last a status.
type Event struct {
	Stdout []byte `json:",omitempty"`
	Stderr []byte `json:",omitempty"`
	Status *int   `json:",omitempty"`
}

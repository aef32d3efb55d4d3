package egress

import (
	"io"
	"testing"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

func TestAFloodNeitherFillsTheDiskNorHidesADestination(t *testing.T) {
	const budget = 4096
	w := &world{}
	log := &auditLog{out: w, budget: budget}
	for range 1000 {
		log.admit(subject{Protocol: "udp"}, policy.Deny("noise"))
	}
	admitted := map[uint16]bool{}
	for port := range uint16(1000) {
		for range 2 {
			if log.admit(subject{Protocol: "tcp", Port: port}, policy.Verdict{Allowed: true}) {
				admitted[port] = true
			}
		}
	}
	if !admitted[0] || admitted[999] || !log.admit(subject{Protocol: "tcp"}, policy.Verdict{Allowed: true}) {
		t.Error("a full log must keep recorded destinations open, and only those")
	}
	log.finish()
	records := w.records(t)
	for _, r := range records {
		if r.Decision == "allow" {
			delete(admitted, r.Port)
		}
	}
	if len(admitted) > 0 || w.audit.Len() > 2*budget+512 {
		t.Errorf("%d bytes of log, and no record of ports %v", w.audit.Len(), admitted)
	}
	if got := int64(len(records)-2) + records[len(records)-1].Omitted; got != 3001 {
		t.Errorf("the log accounts for %d decisions of 3001", got)
	}
}

func TestNothingIsAllowedThatCannotBeRecorded(t *testing.T) {
	w := echoWorld()
	config := w.config(allow("203.0.113.10"))
	reader, broken := io.Pipe()
	reader.Close()
	config.Audit = broken
	_, err := newGuest(t, config).dial("203.0.113.10:7")
	if _, dials := w.asked(); err == nil || len(dials) > 0 {
		t.Errorf("dialled %q: %v", dials, err)
	}
}

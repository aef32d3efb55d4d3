package wire

// CapFlushSignal is the capability of Flush.Signal.
const CapFlushSignal = "flush.signal"

// Capabilities lists all that this build's agent and supervisor know: each
// operation, and each field that is newer than its operation.
func Capabilities() []string {
	var names []string
	for op := OpSetup; op < opEnd; op++ {
		names = append(names, op.String())
	}
	return names
}

// Needs lists the capabilities that a request uses. A peer that lacks one would
// skip a field in silence, so the request must not be sent to it.
func Needs(request []byte) []string {
	op, _ := SplitRequest(request)
	return []string{op.String()}
}

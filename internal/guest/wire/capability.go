package wire

// CapFlushSignal is the capability of Flush.Signal.
const CapFlushSignal = "flush.signal"

// A feature is a field that is newer than its operation.
type feature struct {
	name string
	used bool
}

type extended interface {
	Record
	features() []feature
}

func (e *Exec) features() []feature {
	return []feature{
		{"exec.detach", e.Detach}, {"exec.pid", e.Announce}, {"exec.timeout", e.Timeout != 0}, {"exec.tag", e.Tag != ""},
		{"exec.existing-workdir", e.ExistingDir}, {"exec.service", e.Service}, {"exec.pid1", e.Init},
	}
}

func (f *Flush) features() []feature { return []feature{{CapFlushSignal, f.Signal != 0}} }

func (s *Setup) features() []feature {
	return []feature{{"setup.volumes", len(s.Volumes) > 0}, {"setup.modules", s.ModulesSize != 0}}
}

// Capabilities lists all that this build's agent and supervisor know: each
// operation, and each field that is newer than its operation.
func Capabilities() []string {
	var names []string
	for op := OpSetup; op < opEnd; op++ {
		names = append(names, op.String())
		if r, ok := argumentsOf(op).(extended); ok {
			for _, f := range r.features() {
				names = append(names, f.name)
			}
		}
	}
	return names
}

// Needs lists the capabilities that a request uses. A peer that lacks one would
// skip a field in silence, so the request must not be sent to it.
func Needs(request []byte) []string {
	op, args := SplitRequest(request)
	names := []string{op.String()}
	if r, ok := argumentsOf(op).(extended); ok && Decode(args, r) == nil {
		for _, f := range r.features() {
			if f.used {
				names = append(names, f.name)
			}
		}
	}
	return names
}

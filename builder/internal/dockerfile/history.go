package dockerfile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// history is how each step of a Dockerfile stood when it was last built here.
// It only explains why a step is not cached: keys alone decide that.
type history struct {
	Steps map[string]pastStep `json:"steps"`
	// names tell apart equal instructions in a stage, and survive moved lines.
	names map[*step]string
	first bool
}

type pastStep struct {
	Parent   string `json:"parent"`
	Inputs   inputs `json:"inputs"`
	Finished bool   `json:"finished"`
}

func (b *Build) historyNote() string { return "history " + b.identity() + " " + b.opts.Target }

func (b *Build) readHistory() *history {
	h := &history{names: map[*step]string{}}
	if !b.cache.ReadNote(b.historyNote(), h) || h.Steps == nil {
		h.Steps = map[string]pastStep{}
	}
	h.first = len(h.Steps) == 0
	seen := map[string]int{}
	for _, s := range b.steps {
		name := hash(s.stage, s.text)
		seen[name]++
		h.names[s] = fmt.Sprint(name, "#", seen[name])
	}
	return h
}

func (b *Build) writeHistory(h *history) {
	current := map[string]pastStep{}
	for _, name := range h.names {
		if past, ok := h.Steps[name]; ok {
			current[name] = past
		}
	}
	_ = b.cache.WriteNote(b.historyNote(), history{Steps: current}) // the next build explains less
}

func (h *history) record(s *step, finished bool) {
	h.Steps[h.names[s]] = pastStep{s.parent.id, allInputs(s), finished}
}

func allInputs(s *step) inputs {
	all := maps.Clone(s.inputs)
	for _, o := range s.origins {
		switch {
		case o.kind != fromStage:
		case o.stage.files.isImage:
			all.add("image "+o.stage.name, o.stage.files.id)
		default:
			all.add("stage "+o.stage.name, o.stage.files.id)
		}
	}
	return all
}

// explain says why s is not in the cache.
func (h *history) explain(s *step, noCache bool) string {
	past, known := h.Steps[h.names[s]]
	switch {
	case noCache:
		return "--no-cache"
	case h.first:
		return "first build"
	case !known:
		return "the instruction is new or changed"
	}
	if changed := changes(past.Inputs, allInputs(s)); changed != "" {
		return changed
	}
	switch {
	case past.Parent != s.parent.id && s.parent.isImage:
		return "the base image or an earlier step changed"
	case past.Parent != s.parent.id:
		return "an earlier step changed"
	case !past.Finished:
		return "it did not finish last time"
	}
	return "it has left the cache"
}

func changes(before, after inputs) string {
	const shown = 3
	var all []string
	for name, value := range after {
		if old, known := before[name]; !known {
			all = append(all, name+" was added")
		} else if old != value {
			all = append(all, name+" changed")
		}
	}
	for name := range before {
		if _, kept := after[name]; !kept {
			all = append(all, name+" was removed")
		}
	}
	slices.Sort(all)
	if len(all) > shown {
		all = append(all[:shown], fmt.Sprintf("and %d more", len(all)-shown))
	}
	return strings.Join(all, ", ")
}

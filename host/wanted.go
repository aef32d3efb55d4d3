package host

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
	"github.com/sbxkit/sbxkit/registry"
)

// Wanted is the list of templates that a node should have.
type Wanted struct {
	Templates []WantedTemplate
	// Deadline bounds a Sync. Zero is no bound.
	Deadline time.Duration
}

// WantedTemplate is one entry of the list.
type WantedTemplate struct {
	Ref string
	// Warm is what Sync reads into the page cache. The default is WarmHot.
	Warm Warmth
	// Pool is how many restored sandboxes the daemon keeps ready.
	Pool int
}

// Warmth says how much of a template is read into the page cache.
type Warmth string

// The degrees of warmth.
const (
	WarmNone Warmth = "none"
	WarmHot  Warmth = "hot"
	WarmAll  Warmth = "all"
)

const maxWantedPool = 1024

// ReadWanted reads a wanted.yaml: a mapping, or the list of templates alone.
func ReadWanted(path string) (*Wanted, error) {
	var w Wanted
	listed, lines := false, make(map[string]int)
	templates := yamlfile.List(&w.Templates, func(t *WantedTemplate) yamlfile.Decoder {
		return func(n yamlfile.Node) error { return t.decode(n, lines) }
	})
	err := yamlfile.Read(path, func(root yamlfile.Node) error {
		if root.IsList() {
			return templates(root)
		}
		err := yamlfile.Fields{
			"templates": templates.Then(func() error { listed = true; return nil }),
			"deadline":  yamlfile.Duration(&w.Deadline),
		}.Decode(root)
		// An empty file is more often a failed download than a wish for nothing.
		if err == nil && !listed {
			err = errors.New(`it lists no templates: add "templates:" and a list, or "templates: []" to want none`)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return &w, nil
}

// decode reads a mapping, or a reference alone. lines has those read so far.
func (t *WantedTemplate) decode(n yamlfile.Node, lines map[string]int) error {
	decode := yamlfile.String(&t.Ref)
	if n.IsMap() {
		decode = yamlfile.Fields{
			"ref":  decode,
			"warm": yamlfile.Value(&t.Warm, parseWarmth),
			"pool": yamlfile.Int(&t.Pool, 0, maxWantedPool),
		}.Decode
	}
	if err := n.Decode(decode); err != nil {
		return err
	}
	if t.Ref == "" {
		return errors.New(`a template needs a "ref"`)
	}
	ref, err := registry.ParseRef(t.Ref)
	if err != nil {
		return err
	}
	if line, seen := lines[ref.String()]; seen {
		return fmt.Errorf("%s is listed on line %d too", ref, line)
	}
	lines[ref.String()] = n.Line()
	return nil
}

func parseWarmth(s string) (Warmth, error) {
	switch strings.ToLower(s) {
	case "none", "false", "no", "off":
		return WarmNone, nil
	case "hot", "true", "yes", "on":
		return WarmHot, nil
	case "all":
		return WarmAll, nil
	}
	return "", fmt.Errorf("%q is not one of none, hot and all", s)
}

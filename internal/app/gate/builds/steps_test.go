package builds

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// FuzzSteps reads what translate wrote with the builder's parser: whatever a step
// holds, it names no source, image or mount but those that the gateway chose.
func FuzzSteps(f *testing.F) {
	for _, text := range []string{
		"a", "a\nADD https://example.test/x /", "a\rb", `a\`, `a" \`, "<<EOF", "--mount=type=bind,from=oci:/etc x", "root --from=oci:/", "../../etc/passwd",
		"https://example.test/x", "git@example.test:x.git", `"]`, "a\u2028b", "\xff", "# escape=`", "${X:-\n}",
	} {
		for _, kind := range []string{"RUN", "copy", "ENV", "WORKDIR", "USER", "ADD"} {
			f.Add(kind, text, "b", "", "")
			f.Add(kind, "a", text, "", "")
			f.Add(kind, "a", "b", text, "1")
			f.Add(kind, "a", "b", "c", text)
		}
	}
	hash := strings.Repeat("0", 64)
	f.Fuzz(func(t *testing.T, kind, a, b, c, d string) {
		file, err := translate(spec{ReadyCmd: a, Steps: []step{{Type: kind, Args: []string{a, b, c, d}, FilesHash: hash}}}, "", "x")
		if err != nil {
			return
		}
		tree, err := parser.Parse(bytes.NewReader(file.text()))
		if err != nil || len(tree.AST.Children) != len(file.lines) {
			t.Fatalf("%v, in\n%s", err, file.text())
		}
		for _, node := range tree.AST.Children {
			ok := len(node.Heredocs) == 0
			switch parsed, _ := instructions.ParseInstruction(node); i := parsed.(type) { // one that is refused does nothing
			case *instructions.Stage:
				ok = i.BaseName == "scratch" || i.BaseName == "BASE"
			case *instructions.AddCommand:
				ok = slices.Equal(i.SourcePaths, []string{hash})
			case *instructions.CopyCommand:
				ok = ok && i.From == "upload-1" && len(i.SourcePaths) == 1
			default:
				ok = ok && len(node.Flags) == 0
			}
			if !ok {
				t.Errorf("it wrote %s", node.Original)
			}
		}
	})
}

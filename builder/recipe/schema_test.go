package recipe_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"

	"github.com/sbxkit/sbxkit/builder/recipe"
)

func TestSchemaAgreesWithParser(t *testing.T) {
	inTemplateDir(t)
	doc, err := jsonschema.UnmarshalJSON(strings.NewReader(recipe.Schema()))
	if err != nil {
		t.Fatal(err)
	}
	compiler := jsonschema.NewCompiler()
	if err := compiler.AddResource("file:///schema.json", doc); err != nil {
		t.Fatal(err)
	}
	schema := compiler.MustCompile("file:///schema.json")
	validate := func(text string) error {
		var value any
		if err := yaml.Unmarshal([]byte(text), &value); err != nil {
			t.Fatal(err)
		}
		return schema.Validate(value)
	}

	if diff := cmp.Diff(recipe.Keys(), slices.Sorted(maps.Keys(schema.Properties))); diff != "" {
		t.Errorf("the parser and the schema know different keys:\n%s", diff)
	}
	for _, text := range valid {
		parse(t, text)
		if err := validate(text); err != nil {
			t.Errorf("only the schema refuses %q: %v", text, err)
		}
	}
	for _, c := range broken {
		if refused := validate("from: x\n"+c.line) != nil; refused == c.deep {
			t.Errorf("%s: refused by the schema: %v", c.line, refused)
		}
	}
}

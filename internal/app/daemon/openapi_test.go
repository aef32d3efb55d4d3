package daemon

import (
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
)

type schema struct {
	Ref        string `yaml:"$ref"`
	Type       string
	Items      *schema
	OneOf      []schema `yaml:"oneOf"`
	AllOf      []schema `yaml:"allOf"`
	Enum       []string
	Required   []string
	Properties map[string]schema
}

type document struct {
	Paths      map[string]map[string]any
	Components struct{ Schemas map[string]schema }
}

func readOpenAPI(t *testing.T) (doc document) {
	t.Helper()
	if err := yaml.Unmarshal(openAPI, &doc); err != nil {
		t.Fatal(err)
	}
	return doc
}

func TestOpenAPIHasTheRealRoutes(t *testing.T) {
	var described, served []string
	for path, item := range readOpenAPI(t).Paths {
		for method := range item {
			if method != "parameters" {
				described = append(described, strings.ToUpper(method)+" "+path)
			}
		}
	}
	for _, route := range new(daemon).routes() {
		served = append(served, route.pattern)
	}
	slices.Sort(described)
	slices.Sort(served)
	if diff := cmp.Diff(served, described); diff != "" {
		t.Errorf("-served +described:\n%s", diff)
	}
}

func TestOpenAPIHasTheRealMessages(t *testing.T) {
	schemas := readOpenAPI(t).Components.Schemas
	for name, message := range map[string]any{
		"Claim": httpapi.Claim{}, "TTL": httpapi.TTL{}, "Command": httpapi.Command{}, "Input": httpapi.Input{}, "Event": httpapi.Event{},
		"Sandbox": host.SandboxInfo{}, "Pool": host.PoolStatus{}, "Change": host.Change{},
		"Spawned": httpapi.Spawned{}, "Attach": httpapi.Attach{}, "Control": httpapi.Control{}, "Process": host.Process{},
		"Options": httpapi.Options{}, "Fork": httpapi.Fork{}, "Resume": httpapi.Resume{}, "Update": httpapi.Update{},
		"Stats": host.Stats{}, "SnapshotOptions": host.SnapshotOptions{}, "Snapshot": host.Snapshot{},
		"Usage": host.Usage{}, "Room": host.Room{}, "WatchEvent": httpapi.WatchEvent{},
	} {
		checkSchema(t, schemas, name, schemas[name], reflect.TypeOf(message))
	}
	var codes []string
	for _, kind := range errkind.Codes {
		if kind.Name != "" {
			codes = append(codes, kind.Name)
		}
	}
	if diff := cmp.Diff(codes, schemas["Error"].Properties["code"].Enum); diff != "" {
		t.Errorf("error codes, -served +described:\n%s", diff)
	}
}

func checkSchema(t *testing.T, schemas map[string]schema, where string, s schema, of reflect.Type) {
	if s.Ref != "" {
		s = schemas[strings.TrimPrefix(s.Ref, "#/components/schemas/")]
	}
	if len(s.OneOf) > 0 {
		s = s.OneOf[0] // the form that is written
	}
	if of.Kind() == reflect.Pointer {
		of = of.Elem()
	}
	if want := jsonType(of); s.Type != want {
		t.Errorf("%s is described as %q, and is %q", where, s.Type, want)
		return
	}
	switch s.Type {
	case "array":
		checkSchema(t, schemas, where+"[]", *s.Items, of.Elem())
	case "object":
		if of.Kind() == reflect.Map {
			return
		}
		for _, part := range s.AllOf {
			maps.Copy(s.Properties, schemas[strings.TrimPrefix(part.Ref, "#/components/schemas/")].Properties)
		}
		fields, required := jsonFields(of)
		if diff := cmp.Diff(slices.Sorted(maps.Keys(fields)), slices.Sorted(maps.Keys(s.Properties))); diff != "" {
			t.Errorf("%s, -real +described:\n%s", where, diff)
		}
		if !slices.Equal(required, s.Required) {
			t.Errorf("%s requires %q, and always has %q", where, s.Required, required)
		}
		for name, field := range fields {
			checkSchema(t, schemas, where+"."+name, s.Properties[name], field)
		}
	}
}

func jsonType(of reflect.Type) string {
	sample := reflect.Zero(of)
	if of.Kind() == reflect.Slice {
		sample = reflect.MakeSlice(of, 0, 0)
	}
	if of.Kind() == reflect.Map {
		return "object"
	}
	if of.Kind() == reflect.Float64 {
		return "number"
	}
	encoded, _ := json.Marshal(sample.Interface())
	return map[byte]string{'"': "string", '0': "integer", 'f': "boolean", '[': "array", '{': "object"}[encoded[0]]
}

// jsonFields relies on a field that hides an embedded one coming after it.
func jsonFields(of reflect.Type) (fields map[string]reflect.Type, required []string) {
	fields = map[string]reflect.Type{}
	for _, field := range reflect.VisibleFields(of) {
		name, optional, _ := strings.Cut(field.Tag.Get("json"), ",")
		if !field.Anonymous && name != "-" {
			if fields[name] = field.Type; optional == "" {
				required = append(required, name)
			}
		}
	}
	return fields, required
}

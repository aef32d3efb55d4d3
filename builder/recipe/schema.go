package recipe

import _ "embed" // for the schema

//go:embed schema.json
var schema string

// Schema returns a JSON Schema of recipes, for editors. It knows each key in
// its usual spelling only; Parse also takes other letter cases.
func Schema() string { return schema }

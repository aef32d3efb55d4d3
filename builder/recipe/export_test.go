package recipe

import (
	"maps"
	"slices"
)

// Keys returns the keys that the parser knows.
func Keys() []string { return slices.Sorted(maps.Keys((&parser{Recipe: new(Recipe)}).fields())) }

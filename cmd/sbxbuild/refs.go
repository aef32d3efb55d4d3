package main

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/registry"
)

// bareDigest is a digest with no name before it, of at least the length that ls prints.
var bareDigest = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)^(sha256:)?[0-9a-f]{12,64}$`) })

// parseRef reads a reference from the command line, where digests may be short.
func parseRef(cmd *cobra.Command, reference string) (registry.Ref, error) {
	ref, err := registry.ParseRef(reference)
	isBare := bareDigest().MatchString(reference)
	if err == nil && !isBare {
		return ref, nil
	}
	opts, err := storeOptions(cmd)
	if err != nil {
		return ref, err
	}
	if isBare {
		return findLocally(cmd, reference, opts)
	}
	ref, err = registry.ResolveRef(cmd.Context(), reference, opts)
	if errors.Is(err, registry.ErrBadRef) {
		return ref, cli.Usagef("%w", err)
	}
	return ref, err
}

// findLocally returns the local build that has a digest, unless that is a name.
func findLocally(cmd *cobra.Command, digest string, opts registry.Options) (registry.Ref, error) {
	names, err := registry.LocalNames(opts.LocalDir)
	if err != nil {
		return registry.Ref{}, err
	}
	hex := strings.TrimPrefix(strings.ToLower(digest), "sha256:")
	var found []registry.Ref
	for _, name := range names {
		// Without its last digit, a whole digest is looked for too.
		switch ref, err := registry.ResolveRef(cmd.Context(), name+"@"+hex[:min(len(hex), 63)], opts); {
		case err == nil && strings.HasPrefix(ref.Digest.Encoded(), hex):
			found = append(found, ref)
		case err != nil && !errors.Is(err, registry.ErrNotFound):
			return ref, err
		}
	}
	switch {
	case len(found) == 0 || slices.Contains(names, digest):
		return registry.ParseRef(strings.ToLower(digest))
	case len(found) > 1:
		return registry.Ref{}, cli.Usagef("%s is ambiguous: write %s or %s", digest, found[0], found[1])
	}
	return found[0], nil
}

// repositories returns the repositories that references mean: with none, every
// local one. The root of a store means those in it, and onRoot may refuse that.
func repositories(cmd *cobra.Command, references []string, onRoot func(root string, below []string) error) ([]string, error) {
	opts, err := storeOptions(cmd)
	if err != nil {
		return nil, err
	}
	if len(references) == 0 {
		return registry.LocalNames(opts.LocalDir)
	}
	var all []string
	for _, reference := range references {
		below, err := templatesBelow(cmd, reference, opts)
		switch {
		case err != nil:
			return nil, err
		case len(below) == 0:
			all = append(all, reference)
			continue
		case onRoot != nil:
			if err := onRoot(reference, below); err != nil {
				return nil, err
			}
		}
		all = append(all, below...)
	}
	return all, nil
}

// templatesBelow returns nothing if reference is a repository, even an empty one.
func templatesBelow(cmd *cobra.Command, reference string, opts registry.Options) ([]string, error) {
	store, openErr := openStore(cmd, reference)
	if openErr == nil {
		if tagged, err := registry.HasTags(cmd.Context(), store); tagged || err != nil {
			return nil, err
		}
	}
	var below []string
	// A bare HOST reads as a local name, and a mistyped name is not to be dialled.
	if strings.Contains(reference, "/") || strings.HasPrefix(reference, "localhost:") || strings.HasPrefix(reference, "127.") {
		opts.Attempts = 2
		refs, _ := registry.Below(cmd.Context(), reference, opts) // many registries refuse to say
		for _, ref := range refs {
			below = append(below, ref.Repository())
		}
	}
	switch {
	case len(below) > 0:
		return below, nil
	case openErr == nil:
		cli.Logf(cmd)("%s has no tags: a reference ends in the template's name", store.Ref().Repository())
	}
	return nil, openErr
}

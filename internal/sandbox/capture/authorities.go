package capture

import (
	"context"

	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
)

type authoritiesKey struct{}

// WithAuthorities gives the resume of a stored sandbox the CAs that its programs
// trust. They go by the context so that their keys are no part of the public options.
func WithAuthorities(ctx context.Context, authorities inject.Authorities) context.Context {
	return context.WithValue(ctx, authoritiesKey{}, authorities)
}

// AuthoritiesOf returns those of WithAuthorities, if any.
func AuthoritiesOf(ctx context.Context) inject.Authorities {
	authorities, _ := ctx.Value(authoritiesKey{}).(inject.Authorities)
	return authorities
}

package registry

import "context"

func (r *repository) trimLocal(context.Context) {}

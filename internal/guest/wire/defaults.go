package wire

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// WithDefaults fills in what a request leaves to its sandbox: the environment,
// the user, and the directory against which paths are resolved.
func WithDefaults(request []byte, env []string, user, dir string) ([]byte, error) {
	op, args := SplitRequest(request)
	r, ok := argumentsOf(op).(defaulted)
	if !ok {
		return request, nil
	}
	if err := Decode(args, r); err != nil {
		return nil, err
	}
	r.fill(defaults{env, user, dir})
	return Request(op, r), nil
}

// argumentsOf returns an empty record for the operations whose arguments are
// read on their way to the agent, and otherwise nil.
func argumentsOf(op Op) Record {
	switch op {
	case OpExec:
		return new(Exec)
	case OpSetup:
		return new(Setup)
	case OpFlush:
		return new(Flush)
	case OpStat, OpList, OpMkdir, OpMove, OpRemove, OpWatch, OpRead, OpWrite:
		return new(PathRequest)
	case OpImport:
		return new(Import)
	case OpExport:
		return new(Export)
	}
	return nil
}

type defaults struct {
	env       []string
	user, dir string
}

type defaulted interface {
	Record
	fill(defaults)
}

func (e *Exec) fill(d defaults) {
	e.Env, e.User, e.Dir = slices.Concat(d.env, e.Env), cmp.Or(e.User, d.user), d.resolve(e.Dir)
}

func (i *Import) fill(d defaults) { i.User, i.Path = cmp.Or(i.User, d.user), d.resolve(i.Path) }

func (e *Export) fill(d defaults) { e.Path = d.resolve(e.Path) }

func (r *PathRequest) fill(d defaults) {
	r.User = cmp.Or(r.User, d.user)
	for _, name := range []*string{&r.Path, &r.To} {
		if _, inHome := CutHome(*name); *name != "" && !inHome {
			*name = d.resolve(*name)
		}
	}
}

// CutHome returns what follows the ~ of a path in a user's home.
func CutHome(name string) (rest string, found bool) {
	rest, found = strings.CutPrefix(name, "~")
	return rest, found && (rest == "" || rest[0] == '/')
}

func (d defaults) resolve(name string) string { return Within(d.dir, name) }

// Within resolves a guest's path against dir. It does not clean it, since a
// final slash or dot means something to a copy.
func Within(dir, name string) string {
	switch {
	case name == "":
		return dir
	case path.IsAbs(name):
		return name
	case dir == "" || dir == "/":
		return "/" + name
	}
	return dir + "/" + name
}

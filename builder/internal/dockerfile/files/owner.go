package files

import (
	"bufio"
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	mode "github.com/tonistiigi/dchapes-mode"
)

// Owner is a file's user and group.
type Owner struct{ UID, GID int }

// LookupOwner resolves USER[:GROUP] in the tree's /etc/passwd and /etc/group.
// With no group, a name has its primary group and a number has itself.
func LookupOwner(tree Tree, spec string) (Owner, error) {
	user, group, _ := strings.Cut(spec, ":")
	var owner Owner
	if id, ok := parseID(user); ok {
		owner = Owner{id, id}
	} else if user != "" {
		ids, err := lookup(tree, "/etc/passwd", user, 2)
		if err != nil {
			return Owner{}, err
		}
		owner = Owner{ids[0], ids[1]}
	}
	if id, ok := parseID(group); ok {
		owner.GID = id
	} else if group != "" {
		ids, err := lookup(tree, "/etc/group", group, 1)
		if err != nil {
			return Owner{}, err
		}
		owner.GID = ids[0]
	}
	return owner, nil
}

func parseID(s string) (int, bool) {
	id, err := strconv.ParseUint(s, 10, 32)
	return int(id), err == nil
}

// lookup returns the count ids that follow the password in name's line.
func lookup(tree Tree, database, name string, count int) ([]int, error) {
	lines, err := readLines(tree, database)
	if err != nil && !missing(err) {
		return nil, fmt.Errorf("reading the image's %s: %w", database, err)
	}
	for _, line := range lines {
		fields := strings.Split(line, ":")
		if fields[0] != name || len(fields) < 2+count {
			continue
		}
		var ids []int
		for _, field := range fields[2 : 2+count] {
			if id, ok := parseID(field); ok {
				ids = append(ids, id)
			}
		}
		if len(ids) == count {
			return ids, nil
		}
	}
	if name == "root" {
		return make([]int, count), nil
	}
	return nil, fmt.Errorf("%q is not in the image's %s: add it in an earlier step, or use a number", name, database)
}

func readLines(tree Tree, name string) ([]string, error) {
	resolved, err := Resolve(tree, name)
	if err != nil {
		return nil, err
	}
	file, err := tree.Open(resolved)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var lines []string
	scanner := bufio.NewScanner(file)
	scanner.Buffer(nil, maxAccountFile)
	for scanner.Scan() {
		lines = append(lines, strings.TrimSpace(scanner.Text()))
	}
	return lines, scanner.Err()
}

// Chmod gives a file's new permissions.
type Chmod func(Info) int64

// ParseChmod parses an octal mode, or a symbolic one such as u=rwX,go=rX.
func ParseChmod(spec string) (Chmod, error) {
	if octal, err := strconv.ParseUint(spec, 8, 12); err == nil {
		return func(Info) int64 { return int64(octal) }, nil
	}
	set, err := mode.Parse(spec)
	if err != nil || strings.Trim(spec, "0123456789") == "" {
		return nil, fmt.Errorf("--chmod=%s is not a mode: write it as 755 or as u+x", spec)
	}
	return func(info Info) int64 {
		changed := set.Apply(info.FileInfo().Mode())
		bits := int64(changed.Perm())
		for flag, bit := range map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000} {
			if changed&flag != 0 {
				bits |= bit
			}
		}
		return bits
	}, nil
}

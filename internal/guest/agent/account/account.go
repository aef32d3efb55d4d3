// Package account reads the guest's users and groups.
package account

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Find resolves USER[:GROUP].
func Find(user string) (wire.Account, error) {
	passwd, groups := read()
	return resolveAccount(user, passwd, groups)
}

// An image may have neither file; numeric users work without them.
func read() (passwd, groups string) {
	users, _ := os.ReadFile("/etc/passwd")
	group, _ := os.ReadFile("/etc/group")
	return string(users), string(group)
}

// Names maps ids to the names of users, or of groups.
type Names map[uint32]string

// ReadNames returns the names that the guest has now.
func ReadNames() (users, groups Names) {
	passwd, group := read()
	return namesIn(passwd), namesIn(group)
}

func namesIn(file string) Names {
	names := Names{}
	for _, row := range slices.Backward(rows(file, 3)) {
		id, _ := parseID(row[2])
		names[id] = row[0]
	}
	return names
}

// Of returns id's name, or else its number.
func (n Names) Of(id uint32) string { return cmp.Or(n[id], strconv.FormatUint(uint64(id), 10)) }

// resolveAccount reads USER[:GROUP] as Docker does: either may be a name or a
// number, and naming a group drops the user's other groups.
func resolveAccount(spec, passwd, groups string) (wire.Account, error) {
	user, group, _ := strings.Cut(spec, ":")
	if user == "" {
		user = "0"
	}
	account, name := wire.Account{Home: "/"}, ""
	if row := findRow(passwd, user, 6); row != nil {
		name, account.Home = row[0], row[5]
		account.UID, _ = parseID(row[2])
		account.GID, _ = parseID(row[3])
	} else if id, ok := parseID(user); ok {
		account.UID = id
	} else {
		return account, wire.Invalidf("user %q is not in the image's /etc/passwd: add it there, or give a numeric id", user)
	}

	if group != "" {
		id, ok := parseID(group)
		if row := findRow(groups, group, 3); row != nil {
			id, ok = parseID(row[2])
		}
		if !ok {
			return account, wire.Invalidf("group %q is not in the image's /etc/group: add it there, or give a numeric id", group)
		}
		account.GID, name = id, ""
	}
	account.Groups = []uint32{account.GID}
	for _, row := range rows(groups, 4) {
		id, _ := parseID(row[2])
		if name != "" && slices.Contains(strings.Split(row[3], ","), name) && !slices.Contains(account.Groups, id) {
			account.Groups = append(account.Groups, id)
		}
	}
	return account, nil
}

// rows returns the lines of a passwd or group file that have an id and enough columns.
func rows(file string, columns int) (found [][]string) {
	for line := range strings.Lines(file) {
		if row := strings.Split(strings.TrimSpace(line), ":"); len(row) >= columns && !strings.HasPrefix(row[0], "#") {
			if _, ok := parseID(row[2]); ok {
				found = append(found, row)
			}
		}
	}
	return found
}

func findRow(file, nameOrID string, columns int) []string {
	for _, row := range rows(file, columns) {
		if row[0] == nameOrID || row[2] == nameOrID {
			return row
		}
	}
	return nil
}

func parseID(s string) (uint32, bool) {
	if s == "root" {
		return 0, true
	}
	id, err := strconv.ParseUint(s, 10, 32)
	return uint32(id), err == nil
}

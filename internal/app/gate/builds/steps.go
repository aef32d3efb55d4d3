package builds

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// spec is what an SDK sends to start a build.
type spec struct {
	FromImage, FromTemplate string
	FromImageRegistry       *login
	// Force runs every step anew.
	Force              bool
	Steps              []step
	StartCmd, ReadyCmd string
}

type step struct {
	Type      string
	Args      []string
	FilesHash string
	Force     bool
}

const (
	maxSteps = 256
	// maxLine is a little under what a line of a Dockerfile may have.
	maxLine = 60 << 10

	baseStep, lastStep = "base", "finalize"
	defaultUser        = "user"
	// newlineArg stands for the one character that a Dockerfile cannot write in a value.
	newlineArg = "SBX_NEWLINE"
	// viaBash runs its first argument, in bash if the image has it.
	viaBash = `[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0"`
)

// addUser gives an image the user that E2B's SDKs expect. It needs no useradd.
const addUser = `set -e
if ! grep -qs '^user:' /etc/passwd; then
  id=1000; while grep -qs ":$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  shell=/bin/sh; [ ! -x /bin/bash ] || shell=/bin/bash
  echo "user:x:$id:$id::/home/user:$shell" >>/etc/passwd
  grep -qs '^user:' /etc/group || echo "user:x:$id:" >>/etc/group
  [ ! -e /etc/shadow ] || echo 'user:*::0:99999:7:::' >>/etc/shadow
  mkdir -p /home/user; chown "$id:$id" /home/user
fi
mkdir -p /etc/sudoers.d; echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user; chmod 440 /etc/sudoers.d/user`

var (
	validUser = regexp.MustCompile(`^\w[\w.-]{0,63}(:\w[\w.-]{0,63})?$`)
	validKey  = regexp.MustCompile(`^[A-Za-z_][\w.-]*$`)
	validMode = regexp.MustCompile(`^[0-7]{3,4}$`)

	// quoted keeps a value inside its double quotes, and lets its variables be expanded.
	quoted = strings.NewReplacer(`\$`, `\$`, `\`, `\\`, `"`, `\"`, "\n", "${"+newlineArg+"}")
	// literal keeps a path from being read for quotes or variables.
	literal = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `'`, `\'`, `$`, `\$`)
)

// dockerfile is written a line at a time. Each of a caller's texts is matched by
// a pattern, or is inside quotes or JSON, so none can add a flag or a line.
type dockerfile struct {
	lines []line
	user  string
	// step and title are those of the lines that are being added.
	step, title string
}

type line struct{ text, step, title string }

func (d *dockerfile) add(format string, args ...any) {
	d.lines = append(d.lines, line{fmt.Sprintf(format, args...), d.step, d.title})
}

func (d *dockerfile) text() (text []byte) {
	for _, l := range d.lines {
		text = append(text, l.text+"\n"...)
	}
	return text
}

// at returns a line by its number.
func (d *dockerfile) at(number string) line {
	if n, _ := strconv.Atoi(number); n >= 1 && n <= len(d.lines) {
		return d.lines[n-1]
	}
	return line{step: lastStep}
}

func list(words ...string) string {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(words) // texts cannot fail
	return strings.TrimSpace(text.String())
}

func shell(command string) []string { return []string{"/bin/sh", "-c", viaBash, command} }

// translate writes the Dockerfile of s, on the image that the build's From names.
// user is a parent template's, or empty for an image. fresh is new for each build.
func translate(s spec, user, fresh string) (*dockerfile, error) {
	if len(s.Steps) > maxSteps {
		return nil, fmt.Errorf("there are %d steps, and the limit is %d: join commands with &&", len(s.Steps), maxSteps)
	}
	d := &dockerfile{user: cmp.Or(user, defaultUser)}
	for i, step := range s.Steps {
		if d.step, d.title = strconv.Itoa(i+1), "unpacking the upload"; strings.EqualFold(step.Type, "COPY") {
			if !validHash.MatchString(step.FilesHash) {
				return nil, fmt.Errorf("step %s: filesHash is 64 lower-case hex digits", d.step)
			}
			d.add("FROM scratch AS upload-%s", d.step)
			d.add("ADD %s /", step.FilesHash)
		}
	}
	d.step, d.title = baseStep, "adding the user"
	d.add("FROM BASE")
	if user == "" {
		d.add("USER root")
		d.add("RUN %s", list("/bin/sh", "-c", addUser))
		d.add("USER %s", defaultUser)
		d.add("WORKDIR /home/%s", defaultUser)
	} else if !validUser.MatchString(user) {
		return nil, fmt.Errorf("the template's user, %.100q, is not a name or a number", user)
	}
	for i, step := range s.Steps {
		d.step, d.title = strconv.Itoa(i+1), titleOf(step)
		if step.Force && !slices.ContainsFunc(s.Steps[:i], forced) {
			d.add("ARG SBX_BUILD=%s", fresh)
		}
		if err := d.addStep(step); err != nil {
			return nil, fmt.Errorf("step %s: %w", d.step, err)
		}
	}
	// A template that is built on this one finds the ready command there.
	if d.step = lastStep; s.ReadyCmd != "" {
		d.add("HEALTHCHECK CMD %s", list(shell(s.ReadyCmd)...))
	}
	if i := slices.IndexFunc(d.lines, func(l line) bool { return len(l.text) > maxLine }); i >= 0 {
		return nil, fmt.Errorf("step %s is longer than 60 KiB: copy a script in, and run that", d.lines[i].step)
	}
	return d, nil
}

func forced(s step) bool { return s.Force }

func titleOf(s step) string {
	if strings.EqualFold(s.Type, "ENV") { // its values may be secret
		return "ENV"
	}
	return fmt.Sprintf("%.200s", strings.ToUpper(s.Type)+" "+strings.Join(strings.Fields(strings.Join(s.Args, " ")), " "))
}

func (d *dockerfile) addStep(s step) error {
	kind, args := strings.ToUpper(s.Type), slices.Concat(s.Args, make([]string, 4))
	if kind != "RUN" && strings.ContainsFunc(strings.Join(args, ""), func(r rune) bool { return unicode.IsControl(r) && (kind != "ENV" || r != '\n' && r != '\t') }) {
		return errors.New("it has a control character")
	} else if args[0] == "" {
		return errors.New("it has no arguments")
	}
	switch kind {
	case "RUN":
		return d.addRun(args[0], cmp.Or(args[1], d.user))
	case "COPY":
		return d.addCopy(args[0], args[1], cmp.Or(args[2], d.user), args[3])
	case "ENV":
		return d.addEnv(s.Args)
	case "WORKDIR":
		d.add(`WORKDIR "%s"`, quoted.Replace(args[0]))
		return nil
	case "USER":
		return d.setUser(args[0])
	}
	return fmt.Errorf("%.20q is not RUN, COPY, ENV, WORKDIR or USER", s.Type)
}

func checkUser(user string) error {
	if !validUser.MatchString(user) {
		return fmt.Errorf("%.100q is not USER or USER:GROUP", user)
	}
	return nil
}

func (d *dockerfile) setUser(user string) error {
	if user != d.user {
		d.user = user
		d.add("USER %s", user)
	}
	return checkUser(user)
}

func (d *dockerfile) addRun(command, user string) error {
	before := d.user
	if err := d.setUser(user); err != nil {
		return err
	}
	d.add("RUN %s", list(shell(command)...))
	return d.setUser(before)
}

func (d *dockerfile) addEnv(pairs []string) error {
	if len(pairs)%2 != 0 {
		return errors.New("its arguments are not pairs of name and value")
	}
	for pair := range slices.Chunk(pairs, 2) {
		if !validKey.MatchString(pair[0]) {
			return fmt.Errorf("%.100q is not the name of a variable", pair[0])
		}
		if strings.Contains(pair[1], "\n") {
			d.add("ARG %s", newlineArg)
		}
		d.add(`ENV %s="%s"`, pair[0], quoted.Replace(pair[1]))
	}
	return nil
}

func (d *dockerfile) addCopy(source, dest, owner, mode string) error {
	if dest == "" {
		return errors.New("it has no destination")
	}
	if mode != "" {
		if !validMode.MatchString(mode) {
			return fmt.Errorf("%.20q is not a mode: write it like 0644", mode)
		}
		mode = " --chmod=" + mode
	}
	// The SDK has matched the pattern, and its upload holds nothing else.
	source = path.Clean("/" + source)
	if i := strings.IndexAny(source, `*?[{\`); i >= 0 {
		source = path.Dir(source[:i] + "x")
	}
	d.add("COPY --from=upload-%s --chown=%s%s %s", d.step, owner, mode, list(literal.Replace(source), `"`+quoted.Replace(dest)+`"`))
	return checkUser(owner)
}

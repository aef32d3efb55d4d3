package s3store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/kballard/go-shellquote"
	"golang.org/x/sys/unix"
	"gopkg.in/ini.v1"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

func chosenProfile() string {
	return cmp.Or(os.Getenv("AWS_PROFILE"), os.Getenv("AWS_DEFAULT_PROFILE"))
}
func profileName() string { return cmp.Or(chosenProfile(), "default") }

func configPath() string      { return awsFile("AWS_CONFIG_FILE", "config") }
func credentialsPath() string { return awsFile("AWS_SHARED_CREDENTIALS_FILE", "credentials") }

func awsFile(variable, name string) string {
	return cmp.Or(os.Getenv(variable), filepath.Join(os.Getenv("HOME"), ".aws", name))
}

// settings say where S3 is. They are read apart from the credentials, since
// they hold even if the profile's own keys are not used, and the SDK leaves
// addressing_style out.
type settings struct{ region, endpoint, addressingStyle, caBundle string }

func readSettings() settings {
	data, _ := textfile.Read(configPath()) // the search for credentials reports a bad file
	file, err := ini.LoadSources(ini.LoadOptions{AllowNestedValues: true, InsensitiveKeys: true, SkipUnrecognizableLines: true}, data)
	if err != nil {
		file = ini.Empty()
	}
	profile, err := file.GetSection("profile " + profileName())
	if err != nil {
		profile = file.Section(profileName())
	}
	value := func(key string) string { return profile.Key(key).Value() }
	services := file.Section("services " + value("services"))
	return settings{
		region: cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION"), value("region"), "us-east-1"),
		endpoint: cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"),
			underS3(services, "endpoint_url"), value("endpoint_url")),
		addressingStyle: strings.ToLower(cmp.Or(underS3(profile, "addressing_style"), value("addressing_style"), "auto")),
		caBundle:        cmp.Or(os.Getenv("AWS_CA_BUNDLE"), value("ca_bundle")),
	}
}

// underS3 returns a setting from the lines that are indented below "s3 =".
func underS3(section *ini.Section, key string) string {
	for _, line := range section.Key("s3").NestedValues() {
		if name, value, _ := strings.Cut(line, "="); strings.EqualFold(strings.TrimSpace(name), key) {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// copyForSDK returns one of the AWS files as a file in memory, in a form that
// the SDK reads as the AWS CLI reads the original. On its own the SDK passes
// over a file that it may not read, and a profile after a byte order mark, and
// would then sign as the machine.
func copyForSDK(path string) (*os.File, error) {
	data, err := textfile.Read(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return nil, err
	}
	lines := strings.Split(string(data), "\n")
	for i, line := range lines {
		if key, command, _ := strings.Cut(line, "="); strings.EqualFold(strings.TrimSpace(key), "credential_process") {
			lines[i] = key + "= " + withoutShell(command)
		}
	}
	fd, err := unix.MemfdCreate("aws", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	if _, err := f.WriteString(strings.Join(lines, "\n")); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// withoutShell quotes each word of a command line. The CLI expands nothing in
// one, while the SDK strips its outer quotes and hands the rest to sh.
func withoutShell(command string) string {
	words, err := shellquote.Split(command)
	if err != nil || len(words) == 0 {
		return command // sh says what is wrong with it
	}
	// A space before # or ; would start a comment.
	quote := strings.NewReplacer("'", `'\''`, "#", "''#", ";", "'';")
	for i, word := range words {
		words[i] = "'" + quote.Replace(word) + "'"
	}
	return "exec " + strings.Join(words, " ")
}

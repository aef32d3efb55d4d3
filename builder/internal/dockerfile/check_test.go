package dockerfile

import (
	"strings"
	"testing"
)

func TestChecksFailABuildThatAsksForIt(t *testing.T) {
	for rule, lines := range map[string]string{
		"StageNameCasing":                "FROM base AS Two",
		"FromAsCasing":                   "FROM base as two",
		"ReservedStageName":              "FROM base AS context",
		"DuplicateStageName":             "FROM base AS one",
		"MaintainerDeprecated":           "MAINTAINER me",
		"NoEmptyContinuation":            "ENV A=b \\\n\n C=d",
		"ConsistentInstructionCasing":    "user app",
		"JSONArgsRecommended":            "CMD serve",
		"MultipleInstructionsDisallowed": "CMD [\"a\"]\nCMD [\"b\"]",
		"LegacyKeyValueFormat":           "ENV A b",
		"SecretsUsedInArgOrEnv":          "ARG NPM_TOKEN",
		"WorkdirRelativePath":            "WORKDIR app",
		"ExposeProtoCasing":              "EXPOSE 53/UDP",
		"ExposeInvalidFormat":            "EXPOSE 8080:80",
	} {
		t.Run(rule, func(t *testing.T) {
			text := "\nFROM base AS one\n" + lines + "\n"
			p := newProject(t, tree{"Dockerfile": "# check=error=true" + text})
			p.refused(ErrInvalid, "Dockerfile:", "skip="+rule)
			if _, err := Lint(p.opts); err == nil || !strings.Contains(err.Error(), rule) {
				t.Errorf("lint: %v", err)
			}
			for _, directive := range []string{"", "# check=error=false", "# check=skip=" + rule + ";error=true", "# check=skip=all;error=1"} {
				p.write("Dockerfile", directive+text)
				_, err := Lint(p.opts)
				p.must(err)
			}
		})
	}
}

func TestChecksPassWhatDockerPasses(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `# check=error=true
ARG NPM_TOKEN
FROM base AS unused
ENV A b
FROM base AS parent
ARG DIR=/app TOKEN_FILE MONKEY
WORKDIR $DIR
CMD ["a"]
FROM parent
WORKDIR below
# check=skip=JSONArgsRecommended
CMD b
`})
	p.build()
}

func TestACheckCommentNeedsNoDirective(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "FROM base\n# check=skip=JSONArgsRecommended\nCMD a"})
	p.build()
	_, err := (&planner{}).parseTrigger("\n# check=skip=all\nUSER a", 1)
	p.must(err)
	p.write("Dockerfile", "# check=errors=true\nFROM base")
	p.refused(ErrInvalid, "Dockerfile:1: ", "write it like")
}

func TestLintCannotSeeTheShellOfABase(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": "# check=error=true\nFROM base\nCMD a"})
	found, err := Lint(Options{File: p.opts.File})
	if err != nil || !strings.Contains(strings.Join(found.Warnings, "\n"), "Dockerfile:3: unless the base image sets SHELL") {
		t.Errorf("%v, with the warnings %q", err, found.Warnings)
	}
}

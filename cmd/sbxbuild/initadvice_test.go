package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/templates"
)

func TestInitSaysThatAServerIsNotStarted(t *testing.T) {
	for dockerfile, want := range map[string]string{
		"":                                      "",
		"FROM a\nCMD [ \"/bin/bash\" ]":         "",
		"FROM a\r\ncmd [\"httpd\", \"-f\"]\r\n": `so cmd ["httpd", "-f"] does not run`,
		"FROM a\nENTRYPOINT serve\nCMD sh":      "so ENTRYPOINT serve CMD sh does not run",
		"FROM a\nCMD sh\nFROM nginx":            "so the base image's CMD does not run",
	} {
		dir := t.TempDir()
		if dockerfile != "" {
			if err := os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(dockerfile), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if _, err := templates.Init(dir, ""); err != nil {
			t.Fatal(err)
		}
		if got := startAdvice(dir); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%q: got %q, want %q", dockerfile, got, want)
		}
	}
}

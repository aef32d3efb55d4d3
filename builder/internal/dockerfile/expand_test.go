package dockerfile

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

func TestModifiers(t *testing.T) {
	p := newProject(t, tree{"Dockerfile": `FROM base
ARG V=v1.2.3 SEP=-
ENV A=${V//./$SEP} B="${V#v}'s" C=${V%%.*} D=${NONE:-${V/1/"}"}} E='${V//./-}' F=\${V}
`})
	p.equal("the environment", p.build().image.Config.Config.Env,
		[]string{pathVariable, "A=v1-2-3", "B=1.2.3's", "C=v1", "D=v}.2.3", "E=${V//./-}", "F=${V}"})
}

func TestExpansionHasALimit(t *testing.T) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector empties pools, and so multiplies what is allocated: `make unit` runs this without it")
	}
	const big = "ENV A=aaaaaaaaaaaaaaaa\nENV A=${A//a/$A}\nENV A=${A//a/$A}\n" // 64 KiB
	numbered := func(format string, n int) string {
		var all strings.Builder
		for i := range n {
			fmt.Fprintf(&all, format, i)
		}
		return all.String()
	}
	for name, instructions := range map[string]string{
		"doubling":           "ARG A=a\n" + strings.Repeat("ARG A=$A$A\n", 60),
		"squaring":           "ENV A=aaaa\n" + strings.Repeat("ENV A=${A//a/$A}\n", 6),
		"in ARG":             "ARG A=aaaa\n" + strings.Repeat("ARG A=${A//?/$A}\n", 6),
		"in quotes":          big + `LABEL a="it's $$ ${A//a/"}"$A}"`,
		"in a heredoc":       big + "COPY <<E /e\nit's ${A//a/$A}\nE",
		"in a mount":         big + "RUN --mount=target=${A//a/$A} a",
		"in a default":       big + "USER ${NONE:-${A//a/$A}}",
		"after an unknown":   big + "WORKDIR $NONE${A//a/$A}",
		"nested":             "ENV A=aaaaaaaaaaaaaaaa\nENV B=" + strings.Repeat("${A//a/", 9) + "a" + strings.Repeat("}", 9),
		"with a brace":       big + "ENV B=${A//}*/$A}",
		"as a pattern":       big + "ENV B=${A%%*$A$A}",
		"deep":               "ENV A=" + strings.Repeat("${A:-", 100) + strings.Repeat("}", 100),
		"deep in the parser": "RUN <<E " + strings.Repeat(strings.Repeat("${A:-", 1000)+"\\\n", 1000) + "\nE",
		"in every step":      big + strings.Repeat("RUN a\n", 5000),
		"ports":              strings.Repeat("EXPOSE 1-65535\n", 5000),
		"inherited ports":    "EXPOSE 1-65535\n" + numbered("FROM s AS s%d\n", 20) + "FROM s\n" + numbered("COPY --from=s%d a b\n", 20),
		"many variables":     "ENV " + numbered("V%d=1 \\\n", 10_000) + "A=1",
		"triggers":           strings.Repeat("ONBUILD USER a\n", 4000) + numbered("FROM s AS s%d\n", 900) + "FROM s\n" + numbered("COPY --from=s%d a b\n", 900),
		"words":              strings.Repeat("USER a\n", 2_000_000),
		"layers":             strings.Repeat("RUN a\n", 1100),
		"a large setting":    big + numbered("LABEL a%d=$A\n", 20),
		"a deep directory":   strings.Repeat("WORKDIR aaaaaaaaaaaaaaaa\n", 5000),
	} {
		p := newProject(t, tree{"Dockerfile": "FROM base AS s\n" + instructions})
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Lint(p.opts)
		runtime.ReadMemStats(&after)
		if !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), "limit of") && !strings.Contains(err.Error(), "more than") {
			t.Errorf("%s: %.200v", name, err)
		}
		if used := (after.TotalAlloc - before.TotalAlloc) >> 20; used > 200 {
			t.Errorf("%s: the refusal allocated %d MiB", name, used)
		}
	}
}

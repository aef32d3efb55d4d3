package deploy

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"go.yaml.in/yaml/v3"

	"github.com/sbxkit/sbxkit/host"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func write(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("systemd-analyze is not installed")
	}
	// It also wants the program to exist.
	unit := bytes.ReplaceAll(read(t, "systemd/sbxpull.service"), []byte("/usr/local/bin/sbxpull"), []byte("/bin/true"))
	out, err := exec.Command("systemd-analyze", "verify", write(t, "sbxpull.service", unit)).CombinedOutput()
	if err != nil || bytes.Contains(out, []byte("sbxpull.service")) { // unknown keys are only warnings
		t.Errorf("%v\n%s", err, out)
	}
}

func TestBuildKitParsesTheContainerfile(t *testing.T) {
	parsed, err := parser.Parse(bytes.NewReader(read(t, "Containerfile")))
	if err != nil {
		t.Fatal(err)
	}
	if stages, _, err := instructions.Parse(parsed.AST, nil); err != nil || len(stages) != 2 || len(parsed.Warnings) > 0 {
		t.Errorf("%d stages, warnings %v: %v", len(stages), parsed.Warnings, err)
	}
}

func TestTheDaemonReadsTheDaemonSetsList(t *testing.T) {
	documents := yaml.NewDecoder(bytes.NewReader(read(t, "kubernetes/daemonset.yaml")))
	var object struct{ Data map[string]string }
	for object.Data == nil {
		if err := documents.Decode(&object); err != nil {
			t.Fatalf("looking for the ConfigMap: %v", err)
		}
	}
	wanted, err := host.ReadWanted(write(t, "wanted.yaml", []byte(object.Data["wanted.yaml"])))
	if err != nil || wanted.Templates[0].Pool == 0 {
		t.Errorf("%+v, %v", wanted, err)
	}
}

func TestTheDaemonSetPutsAPullSecretWhereLoginsAreRead(t *testing.T) {
	type entry struct {
		Name, Value string
		MountPath   string `yaml:"mountPath"`
		Secret      struct {
			Optional bool
			Items    []struct{ Key, Path string }
		}
	}
	var object struct {
		Spec struct {
			Template struct {
				Spec struct {
					Volumes    []entry
					Containers []struct {
						Env    []entry
						Mounts []entry `yaml:"volumeMounts"`
					}
				}
			}
		}
	}
	pod := &object.Spec.Template.Spec
	for documents := yaml.NewDecoder(bytes.NewReader(read(t, "kubernetes/daemonset.yaml"))); pod.Containers == nil; {
		if err := documents.Decode(&object); err != nil {
			t.Fatalf("looking for the DaemonSet: %v", err)
		}
	}
	find := func(entries []entry, match func(entry) bool) entry {
		i := slices.IndexFunc(entries, match)
		if i < 0 {
			t.Fatalf("what is needed is not in %+v", entries)
		}
		return entries[i]
	}
	variable := find(pod.Containers[0].Env, func(e entry) bool { return e.Name == "DOCKER_CONFIG" })
	mount := find(pod.Containers[0].Mounts, func(e entry) bool { return e.MountPath == variable.Value })
	secret := find(pod.Volumes, func(e entry) bool { return e.Name == mount.Name }).Secret
	if !secret.Optional || len(secret.Items) != 1 || secret.Items[0].Key != ".dockerconfigjson" || secret.Items[0].Path != "config.json" {
		t.Errorf("the volume is %+v", secret)
	}
}

package builder

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Difference is what changed from template A to template B. Files and packages
// are those of the images: what a warm-up wrote shows only in Fetch.
type Difference struct {
	A digest.Digest `json:"a"`
	B digest.Digest `json:"b"`
	// Fetch is the number of bytes that a host with A downloads to get B.
	Fetch    int64    `json:"fetch"`
	Settings []Change `json:"settings"`
	Packages []Change `json:"packages"`
	Files    []Change `json:"files"`
}

// ChangeKind says how something differs.
type ChangeKind string

// The kinds of change.
const (
	Added   ChangeKind = "added"
	Removed ChangeKind = "removed"
	Changed ChangeKind = "changed"
)

// Change is one setting, package or file that differs. Old and New describe it for people.
type Change struct {
	Kind ChangeKind `json:"kind"`
	Name string     `json:"name"`
	Old  string     `json:"old,omitempty"`
	New  string     `json:"new,omitempty"`
}

// DiffOptions adjust Diff.
type DiffOptions struct {
	// Home stands in for $SBX_HOME.
	Home string
}

// Diff compares two stored templates, and reads none of their packs. Of tags
// with several variants, it takes b's newest that a has too.
func Diff(ctx context.Context, a, b registry.Ref, opts DiffOptions) (*Difference, error) {
	stores, err := openStores(opts.Home, nil)
	if err != nil {
		return nil, err
	}
	storeA, inA, err := stores.resolve(ctx, a)
	if err != nil {
		return nil, err
	}
	storeB, inB, err := stores.resolve(ctx, b)
	if err != nil {
		return nil, err
	}
	variantB := nearestFirst(inB, inA...)[0]
	variantA := nearestFirst(inA, variantB)[0]
	templateA, err := snapshotfmt.Open(ctx, storeA, variantA.Manifest)
	if err != nil {
		return nil, err
	}
	templateB, err := snapshotfmt.Open(ctx, storeB, variantB.Manifest)
	if err != nil {
		return nil, err
	}
	return difference(ctx, templateA, templateB)
}

func difference(ctx context.Context, a, b *snapshotfmt.Template) (*Difference, error) {
	d := &Difference{A: a.Manifest.Digest, B: b.Manifest.Digest}
	var inventories [2]*snapshotfmt.Inventory
	for i, t := range []*snapshotfmt.Template{a, b} {
		inventory, err := t.Inventory(ctx)
		if err != nil {
			return nil, err
		}
		// A snapshot may lack the list, and has its template's image.
		if inventory == nil && a.Config.Files[snapshotfmt.FileRootfs] == b.Config.Files[snapshotfmt.FileRootfs] {
			inventories = [2]*snapshotfmt.Inventory{{}, {}}
			break
		}
		if inventory == nil {
			return nil, fmt.Errorf("template %s has no list of its files", t.Manifest.Digest)
		}
		inventories[i] = inventory
	}
	same := func(s string) string { return s }
	d.Settings = changes(settingsOf(a.Config), settingsOf(b.Config), same)
	d.Packages = changes(packagesOf(inventories[0]), packagesOf(inventories[1]), same)
	d.Files = changes(filesOf(inventories[0]), filesOf(inventories[1]), describeFile)
	var err error
	d.Fetch, err = b.FetchSize(ctx, a)
	return d, err
}

// changes lists the entries that differ, by name.
func changes[V comparable](before, after map[string]V, describe func(V) string) []Change {
	list := []Change{}
	for name, old := range before {
		if now, ok := after[name]; !ok {
			list = append(list, Change{Kind: Removed, Name: name, Old: describe(old)})
		} else if now != old {
			list = append(list, Change{Kind: Changed, Name: name, Old: describe(old), New: describe(now)})
		}
	}
	for name, now := range after {
		if _, ok := before[name]; !ok {
			list = append(list, Change{Kind: Added, Name: name, New: describe(now)})
		}
	}
	slices.SortFunc(list, func(a, b Change) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

func filesOf(inventory *snapshotfmt.Inventory) map[string]snapshotfmt.InventoryFile {
	files := make(map[string]snapshotfmt.InventoryFile, len(inventory.Files))
	for _, file := range inventory.Files {
		files[file.Path] = file
	}
	return files
}

func describeFile(f snapshotfmt.InventoryFile) string {
	text := fmt.Sprintf("%s %d:%d", f.Mode, f.UID, f.GID)
	switch {
	case f.Link != "":
		text += " -> " + f.Link
	case f.Mode.IsRegular():
		text += fmt.Sprintf(" %s %.8s", units.FormatSize(f.Size), strings.TrimPrefix(f.Digest, "sha256:"))
	}
	return strings.TrimSpace(text)
}

// packagesOf gives each package's version by NAME:ARCH.
func packagesOf(inventory *snapshotfmt.Inventory) map[string]string {
	versions := map[string]string{}
	for _, p := range inventory.Packages {
		versions[strings.TrimSuffix(p.Name+":"+p.Arch, ":")] = p.Version
	}
	return versions
}

func settingsOf(c *snapshotfmt.Config) map[string]string {
	settings := map[string]string{
		"image":       c.Provenance.SourceDigest,
		"base":        c.Provenance.Base,
		"project":     string(c.Files[snapshotfmt.FileProject].Digest),
		"kernel":      c.Provenance.Kernel,
		"sbxkit":      c.Provenance.Tool,
		"vmm":         c.Platform.VMM + " " + c.Platform.VMMVersion,
		"cpus":        strconv.Itoa(c.Machine.CPUs),
		"memory":      units.FormatSize(c.Machine.Memory),
		"disk":        units.FormatSize(c.Machine.Disk),
		"shm":         units.FormatSize(c.Machine.Shm),
		"user":        c.Process.User,
		"workdir":     c.Process.Workdir,
		"volumes":     strings.Join(c.Process.Volumes, " "),
		"stop signal": c.Process.StopSignal,
		"allow":       strings.Join(c.SuggestedAllow, " "),
	}
	for name, command := range map[string]*snapshotfmt.Command{"on_restore": c.OnRestore, "check": c.Check} {
		if command != nil {
			settings[name] = strings.Join(command.Argv, " ")
		}
	}
	maps.DeleteFunc(settings, func(_, value string) bool { return value == "" })
	for _, variable := range c.Process.Env {
		name, value, _ := strings.Cut(variable, "=")
		settings["env "+name] = value
	}
	return settings
}

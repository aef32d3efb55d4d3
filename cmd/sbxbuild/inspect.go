package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// inspected is one variant.
type inspected struct {
	Digest digest.Digest       `json:"digest"`
	Config *snapshotfmt.Config `json:"config"`
	Stats  snapshotfmt.Stats   `json:"stats"`

	label string
}

func newInspectCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "inspect REF",
		Short: "Show a template's settings, provenance and sizes",
		Long: `Show each variant that REF names, newest first. This reads only manifests and
indexes, and works for templates that this machine cannot restore.`,
		Args: cobra.ExactArgs(1),
		RunE: cli.OnFirst(openStore, func(cmd *cobra.Command, store registry.Store, _ []string) error {
			variants, err := inspect(cmd.Context(), store)
			if err != nil {
				return fmt.Errorf("inspecting %s: %w", store.Ref(), err)
			}
			result := struct {
				Ref      registry.Ref `json:"ref"`
				Variants []inspected  `json:"variants"`
			}{store.Ref(), variants}
			return cli.Print(cmd, result, func(w io.Writer) {
				for i, v := range variants {
					if i > 0 {
						fmt.Fprintln(w)
					}
					v.print(w)
				}
			})
		}),
	}
}

func inspect(ctx context.Context, store registry.Store) ([]inspected, error) {
	variants, err := registry.Variants(ctx, store, store.Ref().TagOrDigest())
	if err != nil {
		return nil, err
	}
	var all []inspected
	for _, v := range variants {
		template, err := snapshotfmt.Open(ctx, store, v.Manifest)
		if err != nil {
			return nil, err
		}
		stats, err := template.Stats(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, inspected{v.Digest, template.Config, stats, v.Label()})
	}
	return all, nil
}

func (v inspected) print(w io.Writer) {
	c, s, size := v.Config, v.Stats, units.FormatSize
	row := func(label, format string, args ...any) {
		// Whoever built the template chose much of this text.
		if text := strings.Join(strings.Fields(printable.Text(fmt.Sprintf(format, args...))), " "); text != "" {
			fmt.Fprintf(w, "%s\t%s\n", label, text)
		}
	}
	command := func(label string, command *snapshotfmt.Command) {
		if command != nil {
			row(label, "%.200s", strings.Join(command.Argv, " "))
		}
	}
	row("Name", "%s", c.Name)
	row("Digest", "%s", v.Digest)
	row("Created", "%s (format %d)", c.Created.Format(time.RFC3339), c.FormatVersion)
	row("Runs on", "%s", v.label)
	row("VMM", "%s %s", c.Platform.VMM, c.Platform.VMMVersion)
	row("Machine", "%d vCPU, %s of memory, %s of writable disk", c.Machine.CPUs, size(c.Machine.Memory), size(c.Machine.Disk))
	row("Image", "%s %s", c.Provenance.Source, c.Provenance.SourceDigest)
	row("Restored from", "%s", c.Provenance.Base)
	if c.Sandbox != nil {
		row("Sandbox", "%s %s", c.Sandbox.ID, c.Sandbox.Name)
	}
	row("Kernel", "%s", c.Provenance.Kernel)
	row("Built by", "%s", c.Provenance.Tool)
	row("User", "%s", c.Process.User)
	row("Workdir", "%s", c.Process.Workdir)
	row("Ports", "%s", strings.Join(c.Process.ExposedPorts, " "))
	row("Volumes", "%s", strings.Join(c.Process.Volumes, " "))
	row("Stop signal", "%s", c.Process.StopSignal)
	if check := c.Process.HealthCheck; check != nil {
		row("Health check", "%.200s", strings.Join(check.Argv, " "))
	}
	row("Suggested egress", "%s", strings.Join(c.SuggestedAllow, " "))
	command("Start", c.Start)
	command("On restore", c.OnRestore)
	command("Check", c.Check)

	row("Size", "%s in %d packs: %s new, %s inherited", size(s.Total), s.Packs, size(s.New), size(s.Inherited))
	for _, f := range []struct {
		name   string
		stored int64
	}{
		{snapshotfmt.FileRootfs, s.Rootfs}, {snapshotfmt.FileMemory, s.Memory},
		{snapshotfmt.FileScratch, s.Scratch}, {snapshotfmt.FileVMState, s.VMState}, {snapshotfmt.FileProject, s.Project},
	} {
		if file, has := c.Files[f.name]; has {
			row("  "+f.name, "%s, for %s of data", size(f.stored), size(file.Data))
		}
	}
	row("  unused", "%s", size(s.Unused))
	row("  index", "%s", size(s.Index))
	row("  for builders", "%s of page hashes and file list", size(s.Hashes+s.Inventory))
	if s.HotPages == 0 {
		row("Hot set", "none recorded")
	} else {
		row("Hot set", "%s, which a cold start reads as %s in %d requests", size(s.HotPages*snapshotfmt.PageSize), size(s.HotBytes), s.HotRequests)
	}
}

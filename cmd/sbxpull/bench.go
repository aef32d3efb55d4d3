package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/restorebench"
)

func init() {
	var opts restorebench.Options
	cmd := &cobra.Command{
		Use:   "bench REF",
		Short: "Time `sbxpull start`, as a whole process and phase by phase",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if opts.Runs < 1 || opts.Parallel < 1 {
				return cli.Usagef("--runs and --parallel must be at least 1")
			}
			self, err := os.Executable()
			if err != nil {
				return err
			}
			opts.Host, opts.Ref, opts.Sbxpull = hostOptions(cmd), args[0], self
			result, err := restorebench.Run(cmd.Context(), opts)
			if err != nil {
				return err
			}
			return cli.Print(cmd, result, func(w io.Writer) { printBench(w, result) })
		},
	}
	addHostFlags(cmd)
	f := cmd.Flags()
	f.IntVarP(&opts.Runs, "runs", "n", 20, "how many rounds to time")
	f.IntVar(&opts.Parallel, "parallel", 1, "how many sandboxes to start together in each round")
	f.BoolVar(&opts.Check, "check", false, "also time the template's check, straight after ready")
	f.BoolVar(&opts.Evict, "evict", false, "drop the template from the page cache before each round")
	root.AddCommand(cmd)
}

func printBench(w io.Writer, r *restorebench.Result) {
	vmm := r.VMM
	if r.Emulated {
		vmm += " in software emulation"
	}
	fmt.Fprintf(w, "%s on %s: %d starts, %d at a time, page cache %s\n\n", r.Ref, vmm, r.Starts, r.Parallel, r.PageCache)
	fmt.Fprintln(w, "PHASE\tP50\tP95\tP99")
	ms := func(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }
	for _, t := range r.Timings {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", t.Name, ms(t.P50), ms(t.P95), ms(t.P99))
	}
}

package main

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/sandbox"
)

func init() { root.AddCommand(newTopCommand(), newKillCommand()) }

func newTopCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "top ID",
		Short:             "List the commands that run in a sandbox, and detached ones that ended",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeSandboxes,
		RunE: cli.OnFirst(findSandbox, func(cmd *cobra.Command, s *host.Sandbox, _ []string) error {
			table, err := s.Processes(cmd.Context())
			if err != nil {
				return err
			}
			return cli.Print(cmd, table, func(w io.Writer) {
				fmt.Fprintln(w, "PID\tUSER\tKIND\tTAG\tSTATE\tCOMMAND")
				for _, p := range table {
					fmt.Fprintf(w, "%d\t%s\t%s\t%s\t%s\t%s\n",
						p.PID, cell(cmp.Or(p.User, "root")), processKind(p), cell(cmp.Or(p.Tag, "-")), processState(p), cell(strings.Join(p.Argv, " ")))
				}
			})
		}),
	}
}

// cell keeps a guest's text on one line, and from driving the terminal.
func cell(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) || r == utf8.RuneError }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

func processKind(p sandbox.Process) string {
	switch {
	case p.Start:
		return "start"
	case p.Detached:
		return "detached"
	}
	return "attached"
}

func processState(p sandbox.Process) (state string) {
	switch {
	case p.Exit == nil:
		state = "running"
	case p.Exit.TimedOut:
		state = "timed out"
	case p.Exit.Signal != 0:
		state = fmt.Sprint("ended by signal ", p.Exit.Signal)
	default:
		state = fmt.Sprint("exited with ", p.Exit.Code)
	}
	if p.OOMKilled != "" {
		state += fmt.Sprintf(" (%s ran out of memory)", cell(p.OOMKilled))
	}
	return state
}

func parsePID(text string) (int, error) {
	pid, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || pid < 1 {
		return 0, cli.Usagef("%.40q is not a pid: `sbxpull top ID` lists them", text)
	}
	return pid, nil
}

func newKillCommand() *cobra.Command {
	var name string
	var control sandbox.Control
	cmd := &cobra.Command{
		Use:               "kill ID PID",
		Short:             "Signal a command in a sandbox",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeSandboxes,
		RunE: func(cmd *cobra.Command, args []string) error {
			pid, err := parsePID(args[1])
			if err != nil {
				return err
			}
			if control.Signal, err = guest.ParseSignal(name); err != nil {
				return cli.Usagef("%w", err)
			}
			s, err := findSandbox(cmd, args[0])
			if err == nil {
				err = s.Control(cmd.Context(), pid, control)
			}
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]int{"pid": pid, "signal": int(control.Signal)}, func(io.Writer) {})
		},
	}
	cmd.Flags().StringVarP(&name, "signal", "s", "TERM", "send `SIGNAL`, a name or a number")
	cmd.Flags().BoolVarP(&control.Group, "group", "g", false, "signal the command's whole process group")
	return cmd
}

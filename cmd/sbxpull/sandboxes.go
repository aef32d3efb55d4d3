package main

import (
	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
)

func findSandbox(cmd *cobra.Command, id string) (*host.Sandbox, error) {
	h, err := openSandboxes(cmd)
	if err != nil {
		return nil, err
	}
	return h.Sandbox(id)
}

func listSandboxes(cmd *cobra.Command) ([]host.SandboxInfo, error) {
	h, err := openSandboxes(cmd)
	if err != nil {
		return nil, err
	}
	return h.Sandboxes()
}

func completeSandboxes(cmd *cobra.Command, _ []string, _ string) (ids []string, _ cobra.ShellCompDirective) {
	all, _ := listSandboxes(cmd) // a shell has nowhere to show an error
	for _, info := range all {
		if info.State == host.StateRunning || info.State == host.StatePaused {
			ids = append(ids, cobra.CompletionWithDesc(info.ID, info.Template))
		}
	}
	return ids, cobra.ShellCompDirectiveNoFileComp
}

package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

const refHelp = `A reference is NAME:TAG (local), file:///DIR/NAME:TAG, s3://BUCKET/PREFIX/NAME:TAG
or HOST/REPO:TAG. @DIGEST, whole or as ls shows it, may stand in place of a tag.`

// storeOptions says how this machine reaches stores.
func storeOptions(cmd *cobra.Command) (registry.Options, error) {
	dirs, err := home.Find("")
	if err != nil {
		return registry.Options{}, err
	}
	settings, err := config.Load(dirs)
	if err != nil {
		return registry.Options{}, err
	}
	return settings.Registry(dirs, logging.New(cli.Logf(cmd))), nil
}

// openStore opens the repository of a reference from the command line.
func openStore(cmd *cobra.Command, reference string) (registry.Store, error) {
	ref, err := parseRef(cmd, reference)
	if err != nil {
		return nil, err
	}
	opts, err := storeOptions(cmd)
	if err != nil {
		return nil, err
	}
	return registry.Open(cmd.Context(), ref, opts)
}

// loadSigningKey returns nil for no path. It asks for a password only on a
// terminal, and only if the environment has none.
func loadSigningKey(cmd *cobra.Command, path string) (*sign.PrivateKey, error) {
	if path == "" && cmd.Flags().Changed("sign-key") { // as from a CI secret that is not set
		return nil, cli.Usagef("--sign-key is empty")
	}
	if path == "" {
		return nil, nil
	}
	key, err := sign.LoadPrivateKey(path, func() ([]byte, error) { return keyPassword(cmd, "Password for "+path+": ") })
	if err != nil {
		return nil, cli.Usagef("%w", err)
	}
	return key, nil
}

func keyPassword(cmd *cobra.Command, prompt string) ([]byte, error) {
	password, set := sign.EnvPassword()
	stdin := int(os.Stdin.Fd())
	if set || !term.IsTerminal(stdin) {
		return password, nil
	}
	state, err := term.GetState(stdin)
	if err != nil {
		return nil, err
	}
	fmt.Fprint(cmd.ErrOrStderr(), prompt)
	defer fmt.Fprintln(cmd.ErrOrStderr())
	read := make(chan error, 1)
	go func() {
		var err error
		password, err = term.ReadPassword(stdin)
		read <- err
	}()
	select {
	case err := <-read:
		return password, err
	case <-cmd.Context().Done(): // Ctrl-C must not leave the echo off
		return nil, errors.Join(cmd.Context().Err(), term.Restore(stdin, state))
	}
}

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/registry/sign"
)

func newKeygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen PREFIX",
		Short: "Make a key pair for signing templates",
		Long: `Write PREFIX.key, which signs, and PREFIX.pub, which hosts verify with. Both are
in cosign's format.

The key's password is $SBX_KEY_PASSWORD or $COSIGN_PASSWORD. If neither is set,
it is asked for on a terminal, and is empty elsewhere.`,
		Example: "  sbxbuild keygen fleet",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			prefix := strings.TrimSuffix(args[0], ".key")
			if _, base := filepath.Split(prefix); base == "" {
				return cli.Usagef("PREFIX must end in a name, such as fleet")
			}
			private, public := prefix+".key", prefix+".pub"
			for _, path := range []string{private, public} {
				if _, err := os.Lstat(path); err == nil {
					return fmt.Errorf("%s exists: choose another prefix, or remove it", path)
				}
			}
			password, err := newKeyPassword(cmd)
			if err != nil {
				return err
			}
			if err := writeKeyPair(private, public, password); err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"private": private, "public": public}, func(w io.Writer) {
				fmt.Fprintf(w, "private key\t%s\npublic key\t%s\n", private, public)
			})
		},
	}
}

func newKeyPassword(cmd *cobra.Command) ([]byte, error) {
	password, err := keyPassword(cmd, "Password for the new key (may be empty): ")
	if err != nil || len(password) == 0 {
		return nil, err
	}
	again, err := keyPassword(cmd, "Again: ")
	if err == nil && !bytes.Equal(password, again) {
		err = errors.New("the passwords differ")
	}
	return password, err
}

func writeKeyPair(privatePath, publicPath string, password []byte) error {
	key, err := sign.GenerateKey()
	if err != nil {
		return err
	}
	private, err := key.Encode(password)
	if err != nil {
		return err
	}
	public, err := key.Public().Encode()
	if err != nil {
		return err
	}
	if err := writeKeyFile(privatePath, private, 0o600); err != nil {
		return err
	}
	if err := writeKeyFile(publicPath, public, 0o644); err != nil {
		return errors.Join(err, os.Remove(privatePath))
	}
	return nil
}

// writeKeyFile never replaces a file.
func writeKeyFile(path string, data []byte, mode fs.FileMode) error {
	f, err := atomicfile.Create(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Chmod(mode); err != nil {
		return err
	}
	if _, err := f.Write(data); err != nil {
		return err
	}
	return f.Link(path)
}

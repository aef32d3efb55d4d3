// Package sshagent lends a build the use of SSH keys, and never the keys themselves.
package sshagent

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"
)

// Agent lists keys and signs with them. It refuses every change.
type Agent struct {
	agent.ExtendedAgent
	conn net.Conn // nil for keys from files
}

// Open takes the socket of one running agent, or files of private keys.
func Open(paths []string) (*Agent, error) {
	keys := agent.NewKeyring().(agent.ExtendedAgent)
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
			return connect(path, len(paths))
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		key, err := ssh.ParseRawPrivateKey(text)
		if err == nil {
			err = keys.Add(agent.AddedKey{PrivateKey: key})
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w: name a private key with no passphrase, or the socket of an agent that has it", path, err)
		}
	}
	return &Agent{ExtendedAgent: keys}, nil
}

func connect(socket string, paths int) (*Agent, error) {
	if paths > 1 {
		return nil, fmt.Errorf("%s is an agent's socket: name it alone", socket)
	}
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return nil, err
	}
	return &Agent{agent.NewClient(conn), conn}, nil
}

// Close ends the connection to a running agent.
func (a *Agent) Close() error {
	if a.conn == nil {
		return nil
	}
	return a.conn.Close()
}

var errReadOnly = errors.New("a build cannot change the SSH agent")

// Add is refused.
func (*Agent) Add(agent.AddedKey) error { return errReadOnly }

// Remove is refused.
func (*Agent) Remove(ssh.PublicKey) error { return errReadOnly }

// RemoveAll is refused.
func (*Agent) RemoveAll() error { return errReadOnly }

// Lock is refused.
func (*Agent) Lock([]byte) error { return errReadOnly }

// Unlock is refused.
func (*Agent) Unlock([]byte) error { return errReadOnly }

// Extension is refused.
func (*Agent) Extension(string, []byte) ([]byte, error) { return nil, agent.ErrExtensionUnsupported }

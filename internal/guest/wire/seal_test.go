package wire

import (
	"bytes"
	"crypto/rand"
	"errors"
	"testing"
)

func TestSeal(t *testing.T) {
	var seals [2]Seal
	for i := range seals {
		random := make([]byte, SealKeySize)
		_, _ = rand.Read(random)
		seals[i], _ = NewSeal(random)
	}
	host, agent := seals[0], seals[1]
	message := []byte("a made-up secret")
	if err := host.Apply(agent.Public(), message); err != nil || bytes.Contains(message, []byte("secret")) {
		t.Errorf("sealed as %q, %v", message, err)
	}
	if err := agent.Apply(host.Public(), message); err != nil || string(message) != "a made-up secret" {
		t.Errorf("opened as %q, %v", message, err)
	}
	if err := host.Apply([]byte("short"), message); !errors.Is(err, ErrProtocol) {
		t.Errorf("a bad key gave %v", err)
	}
	agent.Forget()
	if !bytes.Equal(agent.key.Bytes(), make([]byte, SealKeySize)) {
		t.Error("the private key is still there")
	}
}

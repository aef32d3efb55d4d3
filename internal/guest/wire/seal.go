package wire

import (
	"crypto/ecdh"
	"crypto/sha3"
	"fmt"
	"reflect"
)

// SealKeySize is the length of a Seal's keys, private and public.
const SealKeySize = 32

// Seal hides one message from the guest kernel, whose channel buffers keep their
// bytes and end up in a capture. Each side makes one, and sends the other its
// public key. It authenticates nothing: the channel has no third party.
type Seal struct{ key *ecdh.PrivateKey }

// SealKey is the host's public key. The agent answers with its own, as KindData.
type SealKey struct{ Public []byte }

func (k *SealKey) fields(c *codec) { text(c, &k.Public) }

// NewSeal takes SealKeySize random bytes, and clears them.
func NewSeal(random []byte) (Seal, error) {
	defer clear(random)
	key, err := ecdh.X25519().NewPrivateKey(random)
	return Seal{key}, err
}

// Public is what the peer needs.
func (s Seal) Public() []byte { return s.key.PublicKey().Bytes() }

// Apply hides or reveals message in place.
func (s Seal) Apply(peer, message []byte) error {
	public, err := ecdh.X25519().NewPublicKey(peer)
	var shared []byte
	if err == nil {
		shared, err = s.key.ECDH(public)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	defer clear(shared)
	pad := make([]byte, len(message))
	defer clear(pad)
	stream := sha3.NewSHAKE256()
	defer stream.Reset()
	_, _ = stream.Write(shared) // neither can fail
	_, _ = stream.Read(pad)
	// A byte at a time: vector registers would keep the text, and be saved too.
	for i := range message {
		message[i] ^= pad[i]
	}
	return nil
}

// Forget clears the private key, for which crypto/ecdh has no method.
func (s Seal) Forget() {
	for _, field := range reflect.ValueOf(s.key).Elem().Fields() {
		if field.Type() == reflect.TypeFor[[]byte]() {
			clear(field.Bytes())
		}
	}
}

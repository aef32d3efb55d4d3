// Package sign makes and checks signatures that bind a template's digest to its
// name. Keys and signatures are cosign's, and nothing here uses the network.
package sign

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

// MaxSize is the limit on a key file, a signed payload or a bundle.
const MaxSize = 1 << 20

const (
	pemPublic    = "PUBLIC KEY"
	pemEncrypted = "ENCRYPTED SIGSTORE PRIVATE KEY"
	pemOldCosign = "ENCRYPTED COSIGN PRIVATE KEY"
)

// PrivateKey signs.
type PrivateKey struct{ signer crypto.Signer }

// PublicKey verifies.
type PublicKey struct{ key crypto.PublicKey }

// Keys are trusted keys. A signature by any one of them is enough.
type Keys []PublicKey

// GenerateKey makes an ECDSA P-256 key.
func GenerateKey() (*PrivateKey, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return &PrivateKey{key}, nil
}

// Public returns the key that verifies k's signatures.
func (k *PrivateKey) Public() PublicKey { return PublicKey{k.signer.Public()} }

// Encode returns the key as cosign writes it. The password may be empty.
func (k *PrivateKey) Encode(password []byte) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(k.signer)
	if err != nil {
		return nil, err
	}
	sealed, err := seal(der, password)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: pemEncrypted, Bytes: sealed}), nil
}

// Encode returns the key as PEM.
func (k PublicKey) Encode() ([]byte, error) {
	der, err := x509.MarshalPKIXPublicKey(k.key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: pemPublic, Bytes: der}), nil
}

// LoadPrivateKey reads a key that sbxbuild, cosign or openssl wrote. The path
// env://NAME stands for that environment variable's value. It calls password
// only for a key that has one; if password is nil, EnvPassword serves.
func LoadPrivateKey(path string, password func() ([]byte, error)) (*PrivateKey, error) {
	data, err := readKeyFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading the signing key: %w", err)
	}
	key, err := ParsePrivateKey(data, password)
	if err != nil {
		return nil, fmt.Errorf("signing key %s: %w", path, err)
	}
	return key, nil
}

// ParsePrivateKey is LoadPrivateKey for a file's content.
func ParsePrivateKey(data []byte, password func() ([]byte, error)) (*PrivateKey, error) {
	for _, block := range pemBlocks(data) {
		var (
			key any
			err error
		)
		switch block.Type {
		case pemEncrypted, pemOldCosign:
			key, err = unsealKey(block.Bytes, password)
		case "PRIVATE KEY":
			key, err = x509.ParsePKCS8PrivateKey(block.Bytes)
		case "EC PRIVATE KEY":
			key, err = x509.ParseECPrivateKey(block.Bytes)
		case "RSA PRIVATE KEY":
			key, err = x509.ParsePKCS1PrivateKey(block.Bytes)
		case pemPublic:
			return nil, errors.New("it is a public key: sign with the .key file")
		default:
			continue
		}
		if err != nil {
			return nil, err
		}
		signer, ok := key.(crypto.Signer)
		if !ok {
			return nil, errKeyType
		}
		return &PrivateKey{signer}, checkType(signer.Public())
	}
	return nil, errors.New("it holds no private key that we can read: make one with sbxbuild keygen")
}

// LoadKeys reads public keys. A file may hold several, and env://NAME stands
// for that environment variable's value.
func LoadKeys(paths ...string) (Keys, error) {
	var keys Keys
	for _, path := range paths {
		data, err := readKeyFile(path)
		if err != nil {
			return nil, fmt.Errorf("reading a public key: %w", err)
		}
		more, err := ParseKeys(data)
		if err != nil {
			return nil, fmt.Errorf("public key %s: %w", path, err)
		}
		keys = append(keys, more...)
	}
	return keys, nil
}

// ParseKeys is LoadKeys for a file's content.
func ParseKeys(data []byte) (Keys, error) {
	var keys Keys
	for _, block := range pemBlocks(data) {
		if strings.Contains(block.Type, "PRIVATE") {
			return nil, errors.New("it is a private key: hosts need only the .pub file")
		}
		if block.Type != pemPublic {
			continue
		}
		key, err := x509.ParsePKIXPublicKey(block.Bytes)
		if err == nil {
			err = checkType(key)
		}
		if err != nil {
			return nil, err
		}
		keys = append(keys, PublicKey{key})
	}
	if len(keys) == 0 {
		return nil, errors.New("it holds no PEM public key: use the .pub file from sbxbuild keygen")
	}
	return keys, nil
}

var errKeyType = errors.New("the key must be ECDSA, Ed25519, or RSA of 2048 bits or more")

func checkType(key crypto.PublicKey) error {
	switch key := key.(type) {
	case *ecdsa.PublicKey, ed25519.PublicKey:
		return nil
	case *rsa.PublicKey:
		if key.N.BitLen() >= 2048 {
			return nil
		}
	}
	return errKeyType
}

func (k *PrivateKey) sign(message []byte) ([]byte, error) {
	if _, ok := k.signer.(ed25519.PrivateKey); ok {
		return k.signer.Sign(rand.Reader, message, crypto.Hash(0))
	}
	sum := sha256.Sum256(message)
	return k.signer.Sign(rand.Reader, sum[:], crypto.SHA256)
}

func (k PublicKey) verifies(message, signature []byte) bool {
	sum := sha256.Sum256(message)
	switch key := k.key.(type) {
	case *ecdsa.PublicKey:
		return ecdsa.VerifyASN1(key, sum[:], signature)
	case ed25519.PublicKey:
		return ed25519.Verify(key, message, signature)
	case *rsa.PublicKey:
		return rsa.VerifyPKCS1v15(key, crypto.SHA256, sum[:], signature) == nil
	}
	return false
}

func readKeyFile(path string) ([]byte, error) {
	if name, ok := strings.CutPrefix(path, "env://"); ok {
		if os.Getenv(name) == "" {
			return nil, fmt.Errorf("$%s is not set", name)
		}
		return []byte(os.Getenv(name)), nil
	}
	if strings.Contains(path, "-----BEGIN") { // the error would put the key in a log
		return nil, errors.New("give a file's name or env://VARIABLE, not the key itself")
	}
	data, err := textfile.Head(path, MaxSize+1)
	if len(data) > MaxSize {
		return nil, fmt.Errorf("%s is too large to be a key", path)
	}
	return data, err
}

// pemBlocks reads PEM, also after an editor or a YAML file has indented it.
func pemBlocks(data []byte) (blocks []*pem.Block) {
	var rest []byte
	for line := range bytes.Lines(textfile.Normalize(data)) {
		rest = append(append(rest, bytes.TrimSpace(line)...), '\n')
	}
	for {
		var block *pem.Block
		if block, rest = pem.Decode(rest); block == nil {
			return blocks
		}
		blocks = append(blocks, block)
	}
}

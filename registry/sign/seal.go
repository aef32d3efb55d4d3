package sign

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"os"

	"golang.org/x/crypto/nacl/secretbox"
	"golang.org/x/crypto/scrypt"
)

// ErrPassword means that a private key's password is wrong or missing.
var ErrPassword = errors.New("wrong or missing password: set SBX_KEY_PASSWORD")

// EnvPassword returns $SBX_KEY_PASSWORD, else $COSIGN_PASSWORD, and whether
// either is set.
func EnvPassword() ([]byte, bool) {
	password, ok := os.LookupEnv("SBX_KEY_PASSWORD")
	if !ok {
		password, ok = os.LookupEnv("COSIGN_PASSWORD")
	}
	return []byte(password), ok
}

// sealedKey is cosign's encrypted key file.
type sealedKey struct {
	KDF struct {
		Name   string `json:"name"`
		Params struct {
			N int `json:"N"`
			R int `json:"r"`
			P int `json:"p"`
		} `json:"params"`
		Salt []byte `json:"salt"`
	} `json:"kdf"`
	Cipher struct {
		Name  string `json:"name"`
		Nonce []byte `json:"nonce"`
	} `json:"cipher"`
	Ciphertext []byte `json:"ciphertext"`
}

const (
	kdfName    = "scrypt"
	cipherName = "nacl/secretbox"
	nonceSize  = 24
	// cosign reads N of 2^15, 2^16 or 2^17, with these r and p. More could
	// exhaust our memory.
	scryptN, maxScryptN, scryptR, scryptP = 1 << 16, 1 << 17, 8, 1
)

func seal(plain, password []byte) ([]byte, error) {
	var s sealedKey
	s.KDF.Name, s.KDF.Salt = kdfName, make([]byte, 32)
	s.KDF.Params.N, s.KDF.Params.R, s.KDF.Params.P = scryptN, scryptR, scryptP
	s.Cipher.Name, s.Cipher.Nonce = cipherName, make([]byte, nonceSize)
	rand.Read(s.KDF.Salt)
	rand.Read(s.Cipher.Nonce)
	key, err := s.derive(password)
	if err != nil {
		return nil, err
	}
	s.Ciphertext = secretbox.Seal(nil, plain, (*[nonceSize]byte)(s.Cipher.Nonce), key)
	return json.Marshal(s)
}

func unsealKey(data []byte, password func() ([]byte, error)) (any, error) {
	var s sealedKey
	err := json.Unmarshal(data, &s)
	if p := s.KDF.Params; err != nil || s.KDF.Name != kdfName || s.Cipher.Name != cipherName ||
		len(s.Cipher.Nonce) != nonceSize || p.N > maxScryptN || p.R != scryptR || p.P != scryptP {
		return nil, errors.New("the key is damaged, or encrypted in a way that we do not know")
	}
	der, err := s.open(nil)
	if errors.Is(err, ErrPassword) {
		secret, _ := EnvPassword()
		if password != nil {
			if secret, err = password(); err != nil {
				return nil, err
			}
		}
		der, err = s.open(secret)
	}
	if err != nil {
		return nil, err
	}
	return x509.ParsePKCS8PrivateKey(der)
}

func (s *sealedKey) open(password []byte) ([]byte, error) {
	key, err := s.derive(password)
	if err != nil {
		return nil, err
	}
	plain, ok := secretbox.Open(nil, s.Ciphertext, (*[nonceSize]byte)(s.Cipher.Nonce), key)
	if !ok {
		return nil, ErrPassword
	}
	return plain, nil
}

func (s *sealedKey) derive(password []byte) (*[32]byte, error) {
	key, err := scrypt.Key(password, s.KDF.Salt, s.KDF.Params.N, s.KDF.Params.R, s.KDF.Params.P, 32)
	if err != nil {
		return nil, err
	}
	return (*[32]byte)(key), nil
}

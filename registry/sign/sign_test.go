package sign

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
)

func statement(key *PrivateKey, predicate string, d digest.Digest) Signature {
	s := Signature{PayloadType: statementType, Payload: fmt.Appendf(nil, `{"predicateType":%q,"subject":[{"digest":{"sha256":%q}}]}`, predicate, d.Encoded())}
	s.Value = fatal.Must(key.sign(s.message()))
	return s
}

func TestVerify(t *testing.T) {
	key, stranger := fatal.Must(GenerateKey()), fatal.Must(GenerateKey())
	web, other := snapshottest.New(t, snapshottest.Options{Name: "web", Pages: 8}), snapshottest.New(t, snapshottest.Options{Pages: 8})
	index := fmt.Appendf(nil, `{"manifests":[{"digest":%q}]}`, web.Digest)
	otherIndex := fmt.Appendf(nil, `{"manifests":[{"digest":%q}]}`, other.Digest)
	forged := fatal.Must(key.Sign("db", web.Digest))
	forged.Payload = fatal.Must(key.Sign("web", web.Digest)).Payload

	for name, c := range map[string]struct {
		signature       Signature
		index, manifest []byte
		trusted         bool
	}{
		"in a registry":             {signature: fatal.Must(key.Sign("host.example:5000/team/web", web.Digest)), trusted: true},
		"with a tag":                {signature: fatal.Must(key.Sign("host.example/web:v1", web.Digest)), trusted: true},
		"by a stranger":             {signature: fatal.Must(stranger.Sign("web", web.Digest))},
		"under another name":        {signature: fatal.Must(key.Sign("web/db", web.Digest)), manifest: web.Manifest},
		"under no name":             {signature: fatal.Must(key.Sign("", web.Digest)), manifest: web.Manifest},
		"of another template":       {signature: fatal.Must(key.Sign("web", other.Digest))},
		"with another payload":      {signature: forged},
		"of its index":              {signature: fatal.Must(key.Sign("web", digest.FromBytes(index))), index: index, trusted: true},
		"of another index":          {signature: fatal.Must(key.Sign("web", digest.FromBytes(otherIndex))), index: otherIndex},
		"with the index swapped":    {signature: fatal.Must(key.Sign("web", digest.FromBytes(otherIndex))), index: index},
		"in a bundle":               {signature: statement(key, signedPredicate, web.Digest), manifest: web.Manifest, trusted: true},
		"with the manifest swapped": {signature: statement(key, signedPredicate, web.Digest), manifest: append([]byte(" "), web.Manifest...)},
		"that is only a report":     {signature: statement(key, "https://spdx.dev/Document", web.Digest), manifest: web.Manifest},
	} {
		e := NewEvidence(Signature{Payload: []byte("junk")}, c.signature)
		e.Index, e.Manifest = c.index, c.manifest
		if err := (Keys{key.Public()}).Verify(e, "web", web.Digest); (err == nil) != c.trusted || err != nil && !errors.Is(err, ErrUntrusted) {
			t.Errorf("a signature %s: %v", name, err)
		}
	}
	if (Keys{key.Public()}).Verify(nil, "web", web.Digest) == nil || Keys(nil).Verify(NewEvidence(fatal.Must(key.Sign("web", web.Digest))), "web", web.Digest) == nil {
		t.Error("no evidence, or no key, was enough")
	}
}

func TestKeyFiles(t *testing.T) {
	d := digest.FromString("template")
	_, edKey, _ := ed25519.GenerateKey(rand.Reader)
	var public string
	var signatures []Signature
	for _, raw := range []any{fatal.Must(GenerateKey()).signer, edKey, fatal.Must(rsa.GenerateKey(rand.Reader, 2048))} {
		t.Setenv("KEY", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: fatal.Must(x509.MarshalPKCS8PrivateKey(raw))})))
		key := fatal.Must(LoadPrivateKey("env://KEY", nil))
		public, signatures = public+string(fatal.Must(key.Public().Encode())), append(signatures, fatal.Must(key.Sign("web", d)))
	}
	keys := fatal.Must(ParseKeys([]byte("\ufeff  " + strings.ReplaceAll(public, "\n", "\r\n  "))))
	for i, s := range signatures {
		if err := keys.Verify(NewEvidence(s), "web", d); err != nil {
			t.Errorf("key %d: %v", i, err)
		}
	}
	for phrase, err := range map[string]error{
		"only the .pub file": second(LoadKeys("env://KEY")),
		"with the .key file": second(ParsePrivateKey([]byte(public), nil)),
		"no PEM public key":  second(ParseKeys(nil)),
		"$UNSET is not set":  second(LoadKeys("env://UNSET")),
		"not the key itself": second(LoadPrivateKey(public, nil)),
		"too large":          second(LoadKeys("/dev/zero")),
	} {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}

func second[T any](_ T, err error) error { return err }

func TestWrongPassword(t *testing.T) {
	t.Setenv("SBX_KEY_PASSWORD", "wrong")
	if _, err := ParsePrivateKey(fatal.Must(fatal.Must(GenerateKey()).Encode([]byte("right"))), nil); !errors.Is(err, ErrPassword) {
		t.Errorf("got %v", err)
	}
}

// No change to the evidence for one template makes it hold for another.
func FuzzEvidence(f *testing.F) {
	key, signed, other := fatal.Must(GenerateKey()), digest.FromString("signed"), digest.FromString("other")
	f.Add(fatal.Must(json.Marshal(NewEvidence(fatal.Must(key.Sign("web", signed)), statement(key, signedPredicate, signed)))))
	f.Add([]byte(`{"dsseEnvelope":{"payload":"e30=","payloadType":"a","signatures":[{"sig":"AA=="}]}}`))
	f.Add(fatal.Must(key.Public().Encode()))
	f.Fuzz(func(t *testing.T, data []byte) {
		e := NewEvidence()
		_ = json.Unmarshal(data, e) // whatever it fills in will do
		if s, err := ParseBundle(data); err == nil {
			e.Signatures = append(e.Signatures, s)
		}
		keys := Keys{key.Public()}
		if keys.Verify(e, "web", other) == nil || keys.Verify(e, "db", signed) == nil {
			t.Fatal("it was trusted")
		}
		if parsed, err := ParseKeys(data); err == nil && len(parsed) == 0 {
			t.Fatal("no keys, and no error: that would turn verification off")
		}
	})
}

// A key that loads can sign, and its public half verifies that.
func FuzzPrivateKey(f *testing.F) {
	der := fatal.Must(x509.MarshalPKCS8PrivateKey(fatal.Must(GenerateKey()).signer))
	f.Add("PRIVATE KEY", der)
	f.Add(pemEncrypted, []byte(`{"kdf":{"name":"scrypt","params":{"N":2,"r":8,"p":1},"salt":""},`+
		`"cipher":{"name":"nacl/secretbox","nonce":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"},"ciphertext":""}`))
	f.Fuzz(func(t *testing.T, kind string, body []byte) {
		key, err := ParsePrivateKey(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: body}), nil)
		if err != nil {
			return
		}
		if signature, err := key.sign(body); err == nil && !key.Public().verifies(body, signature) {
			t.Error("its own signature does not verify")
		}
	})
}

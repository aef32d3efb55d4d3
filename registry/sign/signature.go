package sign

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/opencontainers/go-digest"
)

const (
	payloadKind     = "cosign container image signature"
	statementType   = "application/vnd.in-toto+json"
	signedPredicate = "https://sigstore.dev/cosign/sign/v1"
)

// Signature is a signed statement about a manifest.
type Signature struct {
	// PayloadType is empty for cosign's "simple signing" payload, which we
	// write, and is the DSSE payload type for one from a Sigstore bundle.
	PayloadType string `json:"payloadType,omitempty"`
	Payload     []byte `json:"payload"`
	Value       []byte `json:"value"`
}

// payload is what "simple signing" signs.
type payload struct {
	Critical struct {
		Identity struct {
			Reference string `json:"docker-reference"`
		} `json:"identity"`
		Image struct {
			Digest digest.Digest `json:"docker-manifest-digest"`
		} `json:"image"`
		Type string `json:"type"`
	} `json:"critical"`
	Optional map[string]any `json:"optional"`
}

// Sign states that the manifest d is a template of repository. Only the last
// part of repository, the template's name, binds.
func (k *PrivateKey) Sign(repository string, d digest.Digest) (Signature, error) {
	var p payload
	p.Critical.Identity.Reference, p.Critical.Image.Digest, p.Critical.Type = repository, d, payloadKind
	data, err := json.Marshal(p)
	if err != nil {
		return Signature{}, err
	}
	value, err := k.sign(data)
	return Signature{Payload: data, Value: value}, err
}

// ParseBundle takes the signature from a Sigstore bundle, which cosign 3 writes
// by default.
func ParseBundle(data []byte) (Signature, error) {
	var bundle struct {
		Envelope struct {
			Payload     []byte `json:"payload"`
			PayloadType string `json:"payloadType"`
			Signatures  []struct {
				Sig []byte `json:"sig"`
			} `json:"signatures"`
		} `json:"dsseEnvelope"`
	}
	e := &bundle.Envelope
	if len(data) > MaxSize || json.Unmarshal(data, &bundle) != nil || e.PayloadType == "" || len(e.Signatures) != 1 {
		return Signature{}, fmt.Errorf("%w: the bundle holds no signed statement", ErrUntrusted)
	}
	return Signature{PayloadType: e.PayloadType, Payload: e.Payload, Value: e.Signatures[0].Sig}, nil
}

// message is the bytes that were signed.
func (s Signature) message() []byte {
	if s.PayloadType == "" {
		return s.Payload
	}
	return fmt.Appendf(nil, "DSSEv1 %d %s %d %s", len(s.PayloadType), s.PayloadType, len(s.Payload), s.Payload)
}

// claim is what a signature says. Those in bundles give no name.
type claim struct {
	digest digest.Digest
	name   string
	named  bool
}

func (s Signature) claim() (claim, bool) {
	if s.PayloadType == "" {
		var p payload
		err := json.Unmarshal(s.Payload, &p)
		return claim{p.Critical.Image.Digest, nameIn(p.Critical.Identity.Reference), true}, err == nil && p.Critical.Type == payloadKind
	}
	var statement struct {
		PredicateType string `json:"predicateType"`
		Subject       []struct {
			Digest map[string]string `json:"digest"`
		} `json:"subject"`
	}
	// Any other predicate, such as a scanner's report, is no approval.
	if s.PayloadType != statementType || json.Unmarshal(s.Payload, &statement) != nil ||
		statement.PredicateType != signedPredicate || len(statement.Subject) != 1 {
		return claim{}, false
	}
	return claim{digest: digest.NewDigestFromEncoded(digest.SHA256, statement.Subject[0].Digest["sha256"])}, true
}

// nameIn returns NAME from HOST/PATH/NAME[:TAG][@DIGEST].
func nameIn(reference string) string {
	name := reference[strings.LastIndexByte(reference, '/')+1:]
	if i := strings.IndexAny(name, ":@"); i >= 0 {
		return name[:i]
	}
	return name
}

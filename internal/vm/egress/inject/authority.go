package inject

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"slices"
	"strings"
	"time"
)

const (
	// lifetime outlasts any pause. No key leaves the host, so none needs to expire.
	lifetime = 20 * 365 * 24 * time.Hour
	// spareAuthorities is how many are kept before those that no rule needs are dropped.
	spareAuthorities = 32
)

// Authority is a CA that can vouch only for Domains and the names below them.
// Its JSON holds its key.
type Authority struct {
	Domains     []string `json:"domains"`
	Certificate []byte   `json:"certificate"`
	Key         []byte   `json:"key"`
}

// Authorities are a sandbox's, oldest first. A name stays with the first that covers
// it, since running programs have read that one.
type Authorities []Authority

func (a Authority) covers(name string) bool {
	return slices.ContainsFunc(a.Domains, func(domain string) bool { return name == domain || strings.HasSuffix(name, "."+domain) })
}

func (all Authorities) index(name string) int {
	return slices.IndexFunc(all, func(a Authority) bool { return a.covers(name) })
}

// Cover returns authorities that cover rules: these, and if need be one more.
func (all Authorities) Cover(rules []Rule) (Authorities, error) {
	var missing []string
	needed := map[int]bool{}
	for _, r := range rules {
		i := all.index(r.Host)
		if needed[i] = true; i < 0 {
			missing = append(missing, strings.TrimPrefix(r.Host, "*."))
		}
	}
	if len(missing) == 0 {
		return all, nil
	}
	var kept Authorities
	for i, a := range all {
		if needed[i] || len(all)-i < spareAuthorities {
			kept = append(kept, a)
		}
	}
	slices.Sort(missing)
	added, err := newAuthority(slices.Compact(missing))
	return append(kept, added), err
}

// PEM returns the certificates, for the guest to trust.
func (all Authorities) PEM() (text []byte) {
	for _, a := range all {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.Certificate})...)
	}
	return text
}

func newAuthority(domains []string) (a Authority, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return a, err
	}
	template := &x509.Certificate{
		// Clients find an issuer by its name, so no two share one.
		Subject:   pkix.Name{Organization: []string{"sbxkit"}, CommonName: "sandbox CA " + rand.Text()},
		NotBefore: time.Now().Add(-24 * time.Hour), NotAfter: time.Now().Add(lifetime),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
		PermittedDNSDomainsCritical: true, PermittedDNSDomains: domains,
		ExcludedIPRanges: []*net.IPNet{
			{IP: make(net.IP, net.IPv4len), Mask: make(net.IPMask, net.IPv4len)},
			{IP: make(net.IP, net.IPv6len), Mask: make(net.IPMask, net.IPv6len)},
		},
	}
	a.Domains = domains
	if a.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err == nil {
		a.Key, err = x509.MarshalECPrivateKey(key)
	}
	return a, err
}

// issue makes a server's certificate. That takes less than the handshake that it is for.
func (all Authorities) issue(name string) (tls.Certificate, error) {
	i := all.index(name)
	if i < 0 {
		return tls.Certificate{}, errors.New("none of the sandbox's CAs covers the name")
	}
	parent, badCertificate := x509.ParseCertificate(all[i].Certificate)
	signer, badKey := x509.ParseECPrivateKey(all[i].Key)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err = errors.Join(badCertificate, badKey, err); err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"sbxkit"}}, DNSNames: []string{name},
		NotBefore: parent.NotBefore, NotAfter: parent.NotAfter, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, parent, key.Public(), signer)
	return tls.Certificate{Certificate: [][]byte{leaf}, PrivateKey: key}, err
}

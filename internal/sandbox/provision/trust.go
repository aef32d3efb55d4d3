package provision

import (
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	// localCA is where update-ca-certificates finds the CAs again.
	localCA = "/usr/local/share/ca-certificates/sbxkit.crt"
	// bundleCopies holds the bundles that a template's or a user's variables name, with the CAs added.
	bundleCopies = "/etc/ssl/sbxkit"
	// addedMark starts our part of a bundle, and addedEnd ends it.
	addedMark, addedEnd = "# This sandbox's CAs, for injected headers\n", "# End of this sandbox's CAs\n"

	maxBundle    = 1 << 20
	trustTimeout = 2 * time.Minute
	nodeVariable = "NODE_EXTRA_CA_CERTS"
)

// systemBundles are those of Debian and Alpine, of Fedora, and of SUSE.
var systemBundles = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/var/lib/ca-certificates/ca-bundle.pem"}

var trustVariables = []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", nodeVariable}

// TrustEnv returns the variables by which programs find the sandbox's CAs. They go over all others.
func (r *Resources) TrustEnv() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.trustEnv
}

// installTrust has the guest trust the sandbox's CAs, unless it does already.
func (r *Resources) installTrust(ctx context.Context) error {
	r.delivering.Lock()
	defer r.delivering.Unlock()
	ours := r.Authorities().PEM()
	if bytes.Equal(ours, r.trusted) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, trustTimeout)
	defer cancel()
	env, err := r.writeBundles(ctx, ours)
	if err != nil {
		return fmt.Errorf("adding the sandbox's CA to the guest's certificates: %w", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trusted, r.trustEnv = ours, env
	return nil
}

func (r *Resources) writeBundles(ctx context.Context, ours []byte) (env []string, _ error) {
	write := func(name string, data []byte) error {
		return r.Guest.Prepare(ctx, wire.Prepare{Files: []wire.File{{Path: name, Data: data, Mode: 0o644}}})
	}
	system, roots, err := r.readSystemBundle(ctx)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(write(localCA, ours), write(system, withAdded(roots, ours))); err != nil {
		return nil, err
	}
	for _, variable := range trustVariables {
		bundle := system
		if variable == nodeVariable {
			bundle = localCA
		}
		if theirs := r.variable(variable); theirs != "" && theirs != bundle {
			bundle = path.Join(bundleCopies, variable+".pem")
			roots, err := r.Guest.ReadFile(ctx, wire.Within(r.Config.Process.Workdir, theirs), maxBundle)
			if err != nil {
				r.Log.Warn(variable+" is left as it is, without the sandbox's CA", "error", err)
				continue
			}
			// That file may hold a key too, and this copy is anyone's to read.
			if err := write(bundle, withAdded(certificatesOf(roots), ours)); err != nil {
				return nil, err
			}
		}
		env = append(env, variable+"="+bundle)
	}
	return env, nil
}

// readSystemBundle names Debian's if the image has none.
func (r *Resources) readSystemBundle(ctx context.Context) (name string, roots []byte, err error) {
	for _, name := range systemBundles {
		if roots, err := r.Guest.ReadFile(ctx, name, maxBundle); !errors.Is(err, fs.ErrNotExist) {
			return name, roots, err
		}
	}
	return systemBundles[0], nil, nil
}

func (r *Resources) variable(name string) (value string) {
	for _, pair := range slices.Concat(r.Config.Process.Env, r.options.Env) {
		if rest, ok := strings.CutPrefix(pair, name+"="); ok {
			value = rest
		}
	}
	return value
}

// withAdded replaces what an earlier sandbox added, as a snapshot's bundle has it.
func withAdded(bundle, ours []byte) []byte {
	before, rest, _ := bytes.Cut(bundle, []byte("\n"+addedMark))
	_, after, _ := bytes.Cut(rest, []byte(addedEnd))
	return slices.Concat(before, []byte("\n"+addedMark), ours, []byte(addedEnd), after)
}

func certificatesOf(text []byte) (certificates []byte) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, "CERTIFICATE") {
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	return certificates
}

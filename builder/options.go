package builder

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// Options describe a build. Only Recipe is required.
type Options struct {
	Recipe *recipe.Recipe
	// Home stands in for $SBX_HOME.
	Home string
	// Tag names the template in the local store. The default is Push's name and
	// tag, else the recipe's name and "latest".
	Tag registry.Ref

	// From replaces the recipe's image, its Dockerfile's base, or the template that its "base" names.
	From string
	// Target and BuildArgs override the recipe's.
	Target    string
	BuildArgs map[string]string
	// Contexts replace the Dockerfile's stages and images by name, each with a
	// directory or with docker-image://IMAGE.
	Contexts map[string]string
	// Secrets are for RUN --mount=type=secret, by id. A template that holds the
	// bytes of one is refused.
	Secrets map[string][]byte
	// SSH is for RUN --mount=type=ssh and ADD of a Git repository, by id: the socket
	// of an agent, or files of private keys. A step can sign with them, and not read them.
	SSH map[string][]string
	// Allow adds to what the recipe lets the guest reach during the build.
	Allow []string

	// NoCache runs every Dockerfile step, and builds even if nothing has changed.
	NoCache bool
	// CacheDir holds the build's work, and its cached steps, images and filesystems, in
	// place of Home's. Builds of people who do not trust each other need one each.
	CacheDir string
	// CacheFrom and CacheTo keep Dockerfile steps in stores.
	CacheFrom []registry.Ref
	CacheTo   registry.Ref
	// StepTimeout bounds each Dockerfile step. The default is an hour.
	StepTimeout time.Duration

	// VMM is auto (the default), firecracker or qemu.
	VMM string
	// Kernel is the guest kernel's source. The default is $SBX_KERNEL, else the
	// distribution's package.
	Kernel string
	// For names files from `sbxpull doctor --profile`. Each of those hosts must
	// be able to restore the result.
	For []string

	// Push is where the template is published.
	Push registry.Ref
	// Replace drops the variants for other hosts from under Push's tag.
	Replace bool
	// Base is the template whose pages are not stored again. The default is what
	// Push names now, else what Tag does. NoBase starts afresh.
	Base   registry.Ref
	NoBase bool
	// Signer signs the template, which then inherits only from a base that was
	// signed by it or by one of BaseKeys.
	Signer   *sign.PrivateKey
	BaseKeys sign.Keys

	// Verify reads the template back from Push, else from the local store, and
	// restores it before that tag moves.
	Verify bool
	Limits Limits
	// Clones is how many restores are timed and verified. The default is 3, or 1
	// in a rehearsal that has no limit to meet.
	Clones int

	// Compare asks for Result.Changes, which reads the base's list of files.
	Compare bool
	// Log gets progress and the guest's output.
	Log io.Writer
	// ShellOnFailure opens a shell, on this process's standard streams, in a
	// guest in which a command has failed.
	ShellOnFailure bool
}

func isSet(ref registry.Ref) bool { return ref != registry.Ref{} }

// complete checks the options and fills in Tag.
func (o *Options) complete() (err error) {
	switch {
	case o.Recipe == nil:
		return invalidf("the build has no recipe")
	case o.Tag.Digest != "" || o.Push.Digest != "" || o.CacheTo.Digest != "":
		return invalidf("a digest cannot be written to: name a tag")
	case isSet(o.Tag) && !o.Tag.IsLocal():
		return invalidf("-t takes a local NAME:TAG: to publish %s, use --push", o.Tag)
	case isSet(o.Push) && o.Push.IsLocal():
		return invalidf("--push %s names no store: write file:///DIR/NAME:TAG, s3://BUCKET/NAME:TAG or HOST/REPO:TAG", o.Push)
	case !slices.Contains([]string{"", "auto", "firecracker", "qemu"}, strings.ToLower(o.VMM)):
		return invalidf("unknown VMM %q: use auto, firecracker or qemu", o.VMM)
	case o.NoBase && isSet(o.Base):
		return invalidf("--base and --no-base contradict each other")
	case o.Recipe.Dockerfile == "" && (o.Target != "" || len(o.BuildArgs) > 0 || len(o.Contexts) > 0):
		return invalidf("--build-context, --target and --build-arg are for a Dockerfile, and %s has none", o.Recipe.Path)
	case !isSet(o.Tag) && isSet(o.Push):
		o.Tag, err = registry.ParseRef(o.Push.Name() + ":" + o.Push.Tag)
	case !isSet(o.Tag):
		o.Tag, err = registry.ParseRef(o.Recipe.Name)
	}
	return mark(cmp.Or(err, o.checkImageName(), o.network().Policy.Validate(), checkClones(o.Clones, o.Verify)), ErrInvalid)
}

func (o *Options) checkImageName() error {
	if o.Recipe.Base != "" {
		_, err := o.parentRef()
		return err
	}
	name, place := o.From, "--from"
	if name == "" {
		name, place = o.Recipe.From, fmt.Sprintf("%s:%d: from", o.Recipe.Path, o.Recipe.FromLine)
	}
	if err := image.CheckName(name); err != nil && name != "" {
		return fmt.Errorf("%s: %w", place, err)
	}
	return nil
}

func (o *Options) network() egress.Config {
	network := o.Recipe.Network
	return egress.Config{Policy: egress.Policy{Public: network.Public, Allow: slices.Concat(network.Allow, o.Allow)}}
}

// cloneAllow is what on_restore and check can reach in a build's clones: what a
// host would grant if it took the recipe's suggestion.
func (o *Options) cloneAllow() []string {
	if network := o.Recipe.Network; !network.Public && len(network.Allow) == 0 {
		return o.Allow
	}
	return slices.Concat(o.Recipe.Allow, o.Allow)
}

// destination is the tag that the build is for.
func (o *Options) destination() registry.Ref { return cmp.Or(o.Push, o.Tag) }

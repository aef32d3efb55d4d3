package platform

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
	"github.com/sbxkit/sbxkit/vmm/qemu"
)

// ErrIncompatible means that a host cannot restore a template.
var ErrIncompatible = errkind.ErrIncompatible

// Overrides lift the refusals that are a matter of caution.
type Overrides struct {
	// AllowEmulated takes an emulated template on a host that can run Firecracker.
	AllowEmulated bool
	// AllowOtherHost takes a template from another CPU model or host kernel.
	AllowOtherHost bool
	// Jail is no refusal's: it goes to the driver that Match returns.
	Jail vmm.Jail
}

// Match returns the driver that restores a template on this machine, or an
// error that wraps ErrIncompatible and gives the reason and the remedy.
func Match(dirs home.Dirs, template snapshotfmt.Platform, overrides Overrides) (vmm.Driver, error) {
	p, err := HostProfile(dirs)
	if err != nil {
		return nil, err
	}
	info, err := p.match(template, overrides)
	if err != nil {
		return nil, err
	}
	driver, err := Driver(info)
	return Jailed(driver, overrides.Jail), err
}

// Accepts returns what Match would on the host that p describes.
func (p Profile) Accepts(template snapshotfmt.Platform, overrides Overrides) error {
	_, err := p.match(template, overrides)
	return err
}

func refuse(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrIncompatible, fmt.Sprintf(format, args...))
}

func (p Profile) match(t snapshotfmt.Platform, overrides Overrides) (vmm.Info, error) {
	if t.Arch != p.Arch {
		return vmm.Info{}, refuse("the template is for %s, and the host is %s: build it on %[2]s", t.Arch, p.Arch)
	}
	info, err := p.matchVMM(t)
	switch {
	case err != nil:
	case !t.Emulated:
		err = p.matchHardware(t, overrides)
	case len(p.Installed(firecracker.Name)) > 0 && !overrides.AllowEmulated:
		err = refuse("the template runs in software emulation, which is no security boundary, " +
			"and the host can run Firecracker: build it with --vmm firecracker, or pass --allow-emulated")
	}
	info.Emulated = t.Emulated
	return info, err
}

// matchVMM finds a VMM that reads the template's state: the very version that
// wrote it, if that is installed.
func (p Profile) matchVMM(t snapshotfmt.Platform) (vmm.Info, error) {
	infos := p.Installed(t.VMM)
	if len(infos) == 0 {
		why := cmp.Or(p.Unusable[t.VMM], "it is not installed")
		return vmm.Info{}, refuse("the template needs %s %s, which the host cannot run: %s", t.VMM, t.VMMVersion, why)
	}
	var have []string
	best := -1
	for i, info := range infos {
		have = append(have, fmt.Sprintf("%s (snapshot format %s)", info.Version, info.SnapshotVersion))
		if reads(info, t.SnapshotVersion) && (best < 0 || info.Version == t.VMMVersion) {
			best = i
		}
	}
	if best >= 0 {
		return infos[best], nil
	}
	where := "list it in SBX_FIRECRACKER"
	if t.VMM == qemu.Name {
		where = "put it first on PATH"
	}
	return vmm.Info{}, refuse("the template was made by %s %s (snapshot format %s), and the host has %s: install that version and %s, or rebuild the template with the host's",
		t.VMM, t.VMMVersion, t.SnapshotVersion, strings.Join(have, ", "), where)
}

// reads reports whether a VMM loads snapshots of a format. Firecracker takes
// older minor versions of its own.
func reads(info vmm.Info, format string) bool {
	if info.SnapshotVersion == format {
		return true
	}
	have, _ := release.Parse(info.SnapshotVersion)
	need, ok := release.Parse(format)
	return ok && info.Name != qemu.Name && have[0] == need[0] && have[1] >= need[1]
}

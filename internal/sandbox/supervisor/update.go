package supervisor

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/provision"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
	"github.com/sbxkit/sbxkit/sandbox"
)

// update fetches its values and opens its ports first, since only those can fail after the checks.
func (s *supervisor) update(u sandbox.Update, reply answer) {
	var opened []sandbox.Port
	var injection *provision.Injection
	if u.Inject != nil && s.record.State != sandbox.StateRunning {
		reply(nil, s.notReady())
		return
	}
	s.aside(func() (err error) {
		if u.Inject != nil {
			if err = s.awaitProvisioned(); err == nil {
				injection, err = s.resources.PrepareInjection(s.ctx, u.Inject)
			}
			if err != nil {
				return err
			}
		}
		for _, port := range u.Ports {
			port, err := s.resources.Forward(s.ctx, port)
			if err != nil {
				return err
			}
			opened = append(opened, port)
		}
		return nil
	}, func(err error) {
		if s.phase == stopping {
			s.tooLate(reply)
			return
		}
		if err == nil {
			err = s.apply(u)
		}
		if err != nil {
			for _, port := range opened {
				s.resources.ClosePort(port)
			}
			reply(nil, err)
			return
		}
		if injection != nil {
			s.resources.Inject(s.ctx, injection)
			s.options.Inject = u.Inject
		}
		s.record.Ports = slices.Concat(s.record.Ports, opened)
		reply(s.publish())
	})
}

func (s *supervisor) apply(u sandbox.Update) error {
	if u.OnTTL == sandbox.OnTTLPause {
		if err := s.canSave(); err != nil {
			return err
		}
	}
	allow := slices.Clone(s.record.Allow)
	for _, entry := range u.Revoke {
		if !slices.ContainsFunc(s.record.Allow, sameEntry(entry)) {
			return errkind.Invalid(fmt.Errorf("%q is not on the allowlist, which is %q", entry, s.record.Allow))
		}
		allow = slices.DeleteFunc(allow, sameEntry(entry))
	}
	for _, entry := range u.Allow {
		if !slices.ContainsFunc(allow, sameEntry(entry)) {
			allow = append(allow, entry)
		}
	}
	var closing []sandbox.Port
	for _, name := range u.Close {
		found := portsNamed(s.record.Ports, name)
		if closing = append(closing, found...); len(found) == 0 {
			return errkind.Invalid(fmt.Errorf("no port %q is forwarded: `sbxpull ps` lists them", name))
		}
	}
	if s.overdue && u.TTL != nil || !s.overdue && len(u.Allow)+len(u.Revoke) > 0 {
		if err := s.resources.Network.SetPolicy(policy.Policy{Allow: allow}); err != nil {
			return errkind.Invalid(err)
		}
	}
	for _, port := range closing {
		s.resources.ClosePort(port)
	}
	s.record.Ports = slices.DeleteFunc(slices.Clone(s.record.Ports), func(p sandbox.Port) bool { return slices.Contains(closing, p) })
	s.record.Allow, s.record.OnTTL = allow, cmp.Or(u.OnTTL, s.record.OnTTL)
	if u.TTL != nil {
		s.overdue = false
		s.expireIn(*u.TTL)
	}
	return nil
}

func sameEntry(entry string) func(string) bool {
	return func(other string) bool { return strings.EqualFold(strings.TrimSpace(entry), strings.TrimSpace(other)) }
}

// portsNamed goes by the host's side, and else by the guest's.
func portsNamed(ports []sandbox.Port, name string) []sandbox.Port {
	var onHost, inGuest []sandbox.Port
	for _, port := range ports {
		if port.Address == name || strings.HasSuffix(port.Address, ":"+name) {
			onHost = append(onHost, port)
		} else if strconv.Itoa(port.Guest) == name {
			inGuest = append(inGuest, port)
		}
	}
	if len(onHost) > 0 {
		return onHost
	}
	return inGuest
}

package sandbox

import "time"

// Update changes a running sandbox, wholly or not at all. Zero fields change nothing.
type Update struct {
	// TTL counts from now. Pointing to zero, it means never.
	TTL   *time.Duration `json:"ttl,omitempty"`
	OnTTL OnTTL          `json:"onTTL,omitempty"`
	// Revoke takes entries off the allowlist, and resets the connections that
	// only they allowed. Allow then adds entries.
	Revoke []string `json:"revoke,omitempty"`
	Allow  []string `json:"allow,omitempty"`
	// Close ends forwarded ports, and the connections through them. Each is a
	// port or an address on the host, or else a port of the guest. Ports are opened.
	Close []string `json:"close,omitempty"`
	Ports []Port   `json:"ports,omitempty"`
	// Inject, unless it is nil, replaces all injections. Empty, it ends them.
	Inject []Injection `json:"inject,omitzero"`
}

// Bind checks the update, fills in its ports' defaults, and binds its injections.
func (u Update) Bind() (Update, error) {
	o := StartOptions{OnTTL: u.OnTTL, Allow: u.Allow, Ports: u.Ports, Inject: u.Inject}
	if u.TTL != nil {
		o.TTL = *u.TTL
	}
	o, err := o.Bind()
	u.Ports, u.Inject = o.Ports, o.Inject
	return u, err
}

// Stats are what a sandbox uses, as its host sees it. Sizes are in bytes.
type Stats struct {
	ID string `json:"id"`
	// CPU is its VMM's processor time since the start or the resume.
	CPU  time.Duration `json:"cpuNanos"`
	CPUs int           `json:"cpus"`
	// Memory is its VMM's proportional share of the host's. PrivateMemory is the
	// part that no other clone could share, and GuestMemory what the guest sees.
	Memory        int64 `json:"memory"`
	PrivateMemory int64 `json:"privateMemory"`
	GuestMemory   int64 `json:"guestMemory"`
	// Disk is what its writable disk occupies, and GuestDisk what the guest sees.
	Disk      int64 `json:"disk"`
	GuestDisk int64 `json:"guestDisk"`
	// Received and Sent are the guest's own traffic, without forwarded ports.
	Received int64 `json:"received"`
	Sent     int64 `json:"sent"`
}

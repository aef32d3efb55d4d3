package control

import (
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// envdVersion tells an SDK which features it may use.
const envdVersion = "0.6.4"

// summary is what every answer says of a sandbox.
type summary struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int64  `json:"memoryMB"`
}

// access is how to reach one.
type access struct {
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken,omitempty"`
}

type connection struct {
	summary
	access
}

type listed struct {
	summary
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	DiskSizeMB int64             `json:"diskSizeMB"`
	State      string            `json:"state"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	// SDKs need these keys. They are null, since a paused sandbox never expires.
	Retention *int       `json:"pausedRetentionSeconds"`
	ExpiresAt *time.Time `json:"expiresAt"`
}

type detail struct {
	listed
	access
	Network   network   `json:"network"`
	Lifecycle lifecycle `json:"lifecycle"`
	PauseMode string    `json:"pauseMode,omitempty"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

func summarize(box service.Sandbox) summary {
	return summary{box.ID, box.TemplateID, box.Template, "sbxgate", envdVersion, box.Machine.CPUs, box.Machine.Memory / units.MiB}
}

func (s *server) connection(box service.Sandbox) connection {
	c := connection{summarize(box), access{Domain: s.domain, AccessToken: box.AccessToken}}
	if box.PrivatePorts {
		c.TrafficToken = box.TrafficToken
	}
	return c
}

func state(box service.Sandbox) string {
	if box.Paused {
		return "paused"
	}
	return "running"
}

func listing(box service.Sandbox) listed {
	return listed{
		summary: summarize(box), StartedAt: box.Started, EndAt: box.Ends.UTC().Truncate(time.Microsecond),
		DiskSizeMB: box.Machine.Disk / units.MiB, State: state(box), Metadata: box.Metadata,
	}
}

func (s *server) detail(box service.Sandbox) detail {
	d := detail{listed: listing(box), access: s.connection(box).access, Network: describeNetwork(box.Spec), Lifecycle: lifecycle{box.AutoResume, "kill"}}
	if box.AutoPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	if box.Paused && box.Boot {
		d.PauseMode = "filesystem"
	} else if box.Paused {
		d.PauseMode = "full"
	}
	return d
}

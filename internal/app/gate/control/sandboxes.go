package control

import (
	"cmp"
	"net/http"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// size is what a caller may ask of a sandbox's hardware, which its snapshot has fixed.
type size struct {
	CPUCount int   `json:"cpuCount"`
	MemoryMB int32 `json:"memoryMB"`
}

func (s size) asked() service.Size {
	return service.Size{CPUs: s.CPUCount, Memory: int64(s.MemoryMB) * units.MiB}
}

type createRequest struct {
	size
	TemplateID      string            `json:"templateID"`
	Timeout         seconds           `json:"timeout"`
	Metadata        map[string]string `json:"metadata"`
	EnvVars         map[string]string `json:"envVars"`
	AutoPause       bool              `json:"autoPause"`
	AutoPauseMemory bool              `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	Internet bool    `json:"allow_internet_access"`
	Network  network `json:"network"`

	Retention    *int  `json:"pausedRetentionSeconds"`
	VolumeMounts []any `json:"volumeMounts"`
	IAM          struct {
		Tokens map[string]any `json:"tokens"`
	} `json:"iam"`
}

func newCreateRequest() createRequest {
	return createRequest{Timeout: defaultTimeout, AutoPauseMemory: true, Internet: true}
}

func (r createRequest) spec() (service.Spec, error) {
	spec := service.Spec{
		Template: cmp.Or(r.TemplateID, "base"), Size: r.asked(), Timeout: r.Timeout.duration(), Metadata: r.Metadata, Env: r.EnvVars,
		AutoPause: r.AutoPause, DiskOnly: !r.AutoPauseMemory, AutoResume: r.AutoResume.Enabled,
	}
	switch {
	case r.Retention != nil:
		return spec, api.NotServed("a retention for paused sandboxes")
	case len(r.VolumeMounts) > 0:
		return spec, api.NotServed("volumes")
	case len(r.IAM.Tokens) > 0:
		return spec, api.NotServed("workload identity")
	}
	var err error
	if spec.Network, err = r.Network.egress(r.Internet); err == nil {
		err = r.Network.ingress(&spec)
	}
	return spec, err
}

func (s *server) create(c call) error {
	request := newCreateRequest()
	if err := c.decode(&request); err != nil {
		return err
	}
	spec, err := request.spec()
	if err != nil {
		return err
	}
	api.Note(c.Context(), "template", spec.Template)
	box, err := s.service.Create(c.Context(), c.tenant, spec)
	if err != nil {
		return err
	}
	api.Note(c.Context(), "sandbox", box.NodeID)
	return c.reply(http.StatusCreated, s.connection(box))
}

func (s *server) describe(c call) error {
	box, err := s.service.Get(c.Context(), c.tenant, c.id)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, s.detail(box))
}

func (s *server) kill(c call) error { return c.done(s.service.Kill(c.Context(), c.tenant, c.id)) }

func (s *server) connect(c call) error { return s.reach(c, defaultTimeout, false) }

func (s *server) resume(c call) error { return s.reach(c, briefTimeout, true) }

func (s *server) reach(c call, timeout seconds, mustBePaused bool) error {
	request := struct {
		size
		Timeout seconds `json:"timeout"`
		Memory  bool    `json:"memory"`
	}{Timeout: timeout, Memory: true}
	if err := c.decode(&request); err != nil {
		return err
	}
	box, err := s.service.Get(c.Context(), c.tenant, c.id)
	if err == nil {
		err = request.asked().Check(box.Machine)
	}
	if err != nil {
		return err
	} else if mustBePaused && !box.Paused {
		return api.Errorf(http.StatusConflict, "the sandbox is running already")
	}
	box, resumed, err := s.service.Connect(c.Context(), c.tenant, c.id, request.Timeout.duration(), !request.Memory)
	switch {
	case err != nil:
		return err
	case resumed:
		return c.reply(http.StatusCreated, s.connection(box))
	}
	return c.reply(http.StatusOK, s.connection(box))
}

func (s *server) setTimeout(c call) error {
	var request struct {
		Timeout *seconds `json:"timeout"`
	}
	if err := c.decode(&request); err != nil {
		return err
	} else if request.Timeout == nil {
		return invalidf("the request has no timeout")
	}
	return c.done(s.service.SetTimeout(c.Context(), c.tenant, c.id, request.Timeout.duration()))
}

func (s *server) refresh(c call) error {
	var request struct {
		Duration seconds `json:"duration"`
	}
	err := c.decode(&request)
	if err == nil {
		_, err = s.service.Running(c.Context(), c.tenant, c.id)
	}
	if err == nil {
		_, _, err = s.service.Connect(c.Context(), c.tenant, c.id, max(request.Duration, briefTimeout).duration(), false)
	}
	return c.done(err)
}

func (s *server) pause(c call) error {
	request := struct {
		Memory bool `json:"memory"`
	}{true}
	if err := c.decode(&request); err != nil {
		return err
	}
	return c.done(s.service.Pause(c.Context(), c.tenant, c.id, !request.Memory))
}

func (s *server) fork(c call) error {
	request := struct {
		Count   int     `json:"count"`
		Timeout seconds `json:"timeout"`
	}{1, briefTimeout}
	if err := c.decode(&request); err != nil {
		return err
	}
	forks, err := s.service.Fork(c.Context(), c.tenant, c.id, request.Count, request.Timeout.duration())
	if err != nil {
		return err
	}
	results := make([]map[string]connection, len(forks))
	for i, fork := range forks {
		results[i] = map[string]connection{"sandbox": s.connection(fork)}
	}
	return c.reply(http.StatusCreated, results)
}

package service

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// SampleInterval is how often Poll should be called.
	SampleInterval = 5 * time.Second
	keptSamples    = int(time.Hour / SampleInterval)
	sampleTimeout  = 2 * time.Second
)

// Sample is a guest's own account of its resources, at one time.
type Sample struct {
	sandbox.Usage
	Time time.Time
	// CPUPercent is the busy share of all its CPUs since the sample before.
	CPUPercent float64
}

// Poll forgets the sandboxes that have ended, and samples those that run.
func (s *Service) Poll(ctx context.Context) {
	var polling errgroup.Group
	polling.SetLimit(16)
	for _, e := range s.entries("") {
		polling.Go(func() error { s.sample(ctx, e); return nil })
	}
	_ = polling.Wait() // none fails
}

func (s *Service) sample(ctx context.Context, e *entry) {
	ctx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	box, err := s.current(ctx, e)
	if err != nil || box.Paused || box.Suspended {
		return
	}
	usage, err := box.Guest.Usage(ctx)
	if err != nil {
		return // a guest that does not answer has a gap
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	next := Sample{Usage: usage, Time: time.Now()}
	if n := len(e.samples); n > 0 {
		if busy, idle := usage.CPUBusy-e.samples[n-1].CPUBusy, usage.CPUIdle-e.samples[n-1].CPUIdle; busy > 0 && idle >= 0 {
			next.CPUPercent = 100 * float64(busy) / (float64(busy) + float64(idle))
		}
	}
	e.samples = append(e.samples[max(0, len(e.samples)+1-keptSamples):], next)
}

// Samples returns a sandbox's last hour, oldest first. They do not outlast the gateway.
func (s *Service) Samples(ctx context.Context, t *tenant.Tenant, id string) ([]Sample, error) {
	e, err := s.entry(t, id)
	if err == nil {
		_, err = s.current(ctx, e)
	}
	if err != nil {
		return nil, err
	}
	read := func() []Sample {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.Clone(e.samples)
	}
	if len(read()) == 0 {
		s.sample(ctx, e)
	}
	return read(), nil
}

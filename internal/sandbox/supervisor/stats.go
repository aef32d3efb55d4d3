package supervisor

import (
	"github.com/sbxkit/sbxkit/sandbox"
)

func (s *supervisor) stats() (sandbox.Stats, error) {
	hardware := s.spec.Bundle.Config.Machine
	stats := sandbox.Stats{ID: s.resources.ID, CPUs: hardware.CPUs, GuestMemory: hardware.Memory, GuestDisk: hardware.Disk}
	stats.Received, stats.Sent = s.resources.Network.Traffic()
	stats.Disk = allocated(s.disk)
	use, err := s.vm.Use()
	stats.CPU, stats.Memory, stats.PrivateMemory = use.CPU, use.Proportional, use.Private
	return stats, err
}

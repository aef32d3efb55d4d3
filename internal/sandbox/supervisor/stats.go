package supervisor

import (
	"syscall"

	"github.com/sbxkit/sbxkit/sandbox"
)

func (s *supervisor) stats() (sandbox.Stats, error) {
	hardware := s.spec.Bundle.Config.Machine
	stats := sandbox.Stats{ID: s.resources.ID, CPUs: hardware.CPUs, GuestMemory: hardware.Memory, GuestDisk: hardware.Disk}
	stats.Received, stats.Sent = s.resources.Network.Traffic()
	disk, err := s.disk.Stat()
	if err != nil {
		return stats, err
	}
	stats.Disk = disk.Sys().(*syscall.Stat_t).Blocks * 512
	use, err := s.vm.Use()
	stats.CPU, stats.Memory, stats.PrivateMemory = use.CPU, use.Proportional, use.Private
	return stats, err
}

package host

import (
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
)

// ErrNoVolume means that there is no state volume of that name.
var ErrNoVolume = volume.ErrNotFound

// Volume describes a state volume.
type Volume struct {
	Name     string    `json:"name"`
	Size     int64     `json:"size"`     // as the guest sees it
	Occupied int64     `json:"occupied"` // on the host's disk
	Modified time.Time `json:"modified"`
	InUse    bool      `json:"inUse"`
}

// Volumes lists the state volumes, sorted by name.
func (h *Host) Volumes() ([]Volume, error) {
	found, err := volume.List(h.dirs.Volumes())
	volumes := make([]Volume, len(found))
	for i, info := range found {
		volumes[i] = Volume(info)
		volumes[i].InUse = info.InUse || errors.Is(state.CheckVolume(h.dirs, info.Name, ""), ErrVolumeInUse)
	}
	return volumes, err
}

// RemoveVolume deletes a state volume and all that it holds, unless it is in use.
func (h *Host) RemoveVolume(name string) error {
	return volume.Remove(h.dirs.Volumes(), name, func() error { return state.CheckVolume(h.dirs, name, "") })
}

package snapshotfmt

// Shrunk lets a small bundle fill many packs.
func (o PackOptions) Shrunk(packSize int64, framePages int) PackOptions {
	o.packSize, o.framePages = packSize, framePages
	return o
}

package snapshotfmt

// WithPackSize lets a small bundle fill many packs.
func (o PackOptions) WithPackSize(size int64) PackOptions {
	o.packSize = size
	return o
}

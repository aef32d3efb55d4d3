// Package snapshotfmt is the stored form of a template: an OCI manifest over a
// config, an index and packs of compressed pages. [Pack] writes it and [Open]
// reads it. docs/format.md specifies the bytes.
package snapshotfmt

package snapshotfmt

const hashSize = 16

// Package campaign is a test: seeded schedules of faults against push, copy,
// prune, pull, gc, a lazy start and the storing of a snapshot, over all three stores.
//
// A world is a store and a host that live through a run of schedules. Each
// schedule runs one job under faults: a bad network, kill -9 or a full disk.
// Then every tag must name a whole template, the host must hold no wrong byte,
// and the job must succeed when it is tried again.
//
// A world's seed fixes its schedules, though not how parallel requests
// interleave. To run one again:
//
//	go test -tags soak ./internal/test/campaign -run 'TestSoakFaults/worlds/^17-'
package campaign

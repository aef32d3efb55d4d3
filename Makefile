# Tools that scripts/install-tools fetched come first.
export PATH := $(CURDIR)/bin/tools:$(PATH):/usr/sbin:/sbin

# What imports Kubernetes is compiled once: not again with -race, nor for arm64.
UNITS = $(shell go list ./... | grep -v -e /e2e$$ -e /bench$$ -e /kube$$ -e /sbxgate$$)
FLEET = SBX_TEST_BIN=$(CURDIR)/bin go test -tags fleet -count=1 -timeout 1h ./e2e

.PHONY: build demo gateway test checks tools images lint unit e2e lab lab-core fleet fuzz soak soak-race soak-lab bench bench-driver

build:
	go build -o bin/ ./cmd/...

demo: build
	scripts/demo

gateway: build
	scripts/gateway

# The end-to-end suite takes as long as all the rest, so the two run side by side.
test:
	$(MAKE) --jobs=2 --keep-going --output-sync=recurse e2e checks

checks: tools build
	$(MAKE) --jobs=1 --keep-going lint unit lab-core

tools:
	scripts/install-tools test

images: tools
	scripts/base-image terminal
	scripts/base-image chromium
	scripts/base-image base
	scripts/interpreter-image
	scripts/sdks
	scripts/released

lint: tools
	go vet -tags soak,fleet ./...
	golangci-lint run
	scripts/check-api
	scripts/check-sdk-tests
	mypy --strict --cache-dir /dev/null templates/chromium/screenshot
	mypy --strict --cache-dir /dev/null --no-site-packages --ignore-missing-imports --allow-subclassing-any templates/code-interpreter-v1/*.py
	CGO_ENABLED=0 GOARCH=arm64 go build ./cmd/sbxagent ./cmd/sbxbuild ./cmd/sbxpull ./internal/app/gate

unit: tools
	GORACE=atexit_sleep_ms=0 go test -race -timeout 25m $(UNITS)
	go test -run ExpansionHasALimit ./builder/internal/dockerfile
	go test -count=1 -timeout 25m ./internal/app/gate/kube ./cmd/sbxgate

e2e: images build
	SBX_TEST_BIN=$(CURDIR)/bin go test -count=1 -timeout 1h ./e2e
	$(FLEET) -run '^TestFleet$$/^(drain|no-certificate)$$'

# The same suite on a real Firecracker. The lab exits with 77, and says why, if there is none.
lab: images
lab-core: LAB_TESTS = ^Test(Run|ForkPauseAndMove|Ports|ProjectIsReadOnly|LazyStartServesPagesAndThenFills|PoolInTheCallersProcess)$$
lab lab-core: tools build
	scripts/test-firecracker || [ $$? = 77 ]
	[ $@ = lab-core ] || scripts/test-captures || [ $$? = 77 ]
	go test -c -o bin/e2e.test ./e2e
	cd e2e && SBX_TEST_BIN=$(CURDIR)/bin ../scripts/lab ../bin/e2e.test -test.v -test.timeout 1h -test.run '$(LAB_TESTS)' || [ $$? = 77 ]

# Three nodes and two gateways, beside a real API server. SCENARIO=drain runs one.
fleet: build
	scripts/install-tools fleet
	scripts/sdks
	$(FLEET) -v -run '^TestFleet$$/$(SCENARIO)'

FUZZTIME = 30s
fuzz: tools
	FUZZTIME=$(FUZZTIME) scripts/soak ' Fuzz'

# PART=REGEXP runs some. What has passed on these files is not run again.
soak: images
	scripts/install-tools soak
	scripts/base-image services
	scripts/base-image clients
	FUZZTIME=$(FUZZTIME) scripts/soak '$(PART)'

# Supervisors and page servers have no terminal, so their reports go to files.
# The agent must stay static.
soak-race: images
	rm -rf bin/race
	go build -race -o bin/race/ ./cmd/sbxbuild ./cmd/sbxpull ./cmd/sbxgate
	go build -o bin/race/ ./cmd/sbxagent
	GORACE="atexit_sleep_ms=0 log_path=$(CURDIR)/bin/race/report" SBX_TEST_BIN=$(CURDIR)/bin/race \
		go test -race -count=1 -skip Chromium -timeout 1h ./e2e
	! grep -s '' bin/race/report.*

soak-lab: images
	scripts/soak '^lab '

# Static, as releases are built.
BENCH = .
bench:
	@scripts/install-tools bench >&2
	@CGO_ENABLED=0 go test -c -o bin/bench.test ./bench
	@cd bench && ../bin/bench.test -test.run '^$$' -test.bench '$(BENCH)' -test.benchtime 1x -test.timeout 3h $(if $(JSON),-json)

# The driver's own time beside a fake VMM, and the jailer's share in the lab.
bench-driver:
	go test -run '^$$' -bench Fake -benchtime 51x ./vmm/firecracker
	scripts/test-firecracker -test.run='^$$' -test.bench=Lab -test.benchtime=9x

# Tools that scripts/install-tools fetched come first.
export PATH := $(CURDIR)/bin/tools:$(PATH):/usr/sbin:/sbin

UNITS = $(shell go list ./... | grep -v -e /e2e$$ -e /bench$$)

.PHONY: build demo test tools lint unit e2e lab soak bench

build:
	go build -o bin/ ./cmd/...

demo: build
	scripts/demo

test: lint unit e2e lab

tools:
	scripts/install-tools test
	scripts/base-image terminal
	scripts/base-image chromium

lint: tools
	go vet -tags soak ./...
	golangci-lint run
	mypy --strict --cache-dir /dev/null templates/chromium/screenshot

unit: tools
	go test -race -timeout 20m $(UNITS)

e2e: tools build
	SBX_TEST_BIN=$(CURDIR)/bin go test -count=1 -timeout 30m ./e2e

# The same suite on a real Firecracker. The lab exits with 77, and says why, if there is none.
lab: tools build
	scripts/test-firecracker || [ $$? = 77 ]
	go test -c -o bin/e2e.test ./e2e
	cd e2e && SBX_TEST_BIN=$(CURDIR)/bin ../scripts/lab ../bin/e2e.test -test.v -test.timeout 40m || [ $$? = 77 ]

soak: tools
	go test -tags soak -run '^TestSoak' -count=1 -p 1 -timeout 3h -v ./...

BENCH = .
bench:
	scripts/install-tools bench
	go test -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 3h ./bench

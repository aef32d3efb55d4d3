version: 2
project_name: sbxkit

builds:
  - &tool
    id: sbxbuild
    binary: sbxbuild
    main: ./cmd/sbxbuild
    env: [CGO_ENABLED=0]
    goos: [linux]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags: ["-s -w -X github.com/sbxkit/sbxkit/internal/base/version.release={{ .Tag }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"
  - <<: *tool
    id: sbxpull
    binary: sbxpull
    main: ./cmd/sbxpull
  - <<: *tool
    id: sbxagent
    binary: sbxagent
    main: ./cmd/sbxagent
  - <<: *tool
    id: sbxgate
    binary: sbxgate
    main: ./cmd/sbxgate

# One archive for all: sbxbuild and sbxgate look for sbxagent beside themselves.
archives:
  - formats: [tar.gz]
    files: [README.md, docs/*, internal/app/daemon/openapi.yaml, deploy/Containerfile, deploy/systemd/*, deploy/helm/**/*, deploy/github/*.yml]

checksum:
  name_template: SHA256SUMS

release:
  github: {owner: sbxkit, name: sbxkit}

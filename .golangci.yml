version: "2"
run:
  build-tags: [soak]
linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        leaves:
          files: ["**/rootfs/**", "**/snapshotfmt/**", "**/vmm/**", "!$test"]
          deny:
            - {pkg: github.com/sbxkit/sbxkit/builder, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/host, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/registry, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/internal/vm/machine, desc: imports run one way}
        rootfs:
          files: ["**/rootfs/**", "!$test"]
          deny:
            - {pkg: github.com/sbxkit/sbxkit/snapshotfmt, desc: rootfs is a leaf}
            - {pkg: github.com/sbxkit/sbxkit/vmm, desc: rootfs is a leaf}
        format:
          files: ["**/snapshotfmt/**", "!$test"]
          deny:
            - {pkg: net, desc: the format knows no network}
            - {pkg: github.com/sbxkit/sbxkit/vmm, desc: the format knows no VM}
        middle:
          files: ["**/registry/**", "**/internal/{machine,supervisor,cache,pool}/**", "!$test"]
          deny:
            - {pkg: github.com/sbxkit/sbxkit/builder, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/host, desc: imports run one way}
        lower:
          files: ["**/internal/{egress,guest,lazyfs}/**", "!$test"]
          deny:
            - {pkg: github.com/sbxkit/sbxkit/builder, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/host, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/internal/vm/machine, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/internal/sandbox/supervisor, desc: imports run one way}
            - {pkg: github.com/sbxkit/sbxkit/internal/node/cache, desc: imports run one way}
        host:
          files: ["**/host/**", "**/cmd/sbxpull/**", "!$test"]
          deny:
            - {pkg: github.com/sbxkit/sbxkit/builder, desc: hosts do not build}
        agent:
          files: ["**/cmd/sbxagent/**", "**/internal/guest/agent/**", "**/internal/guest/wire/**", "!$test"]
          deny:
            - {pkg: net$, desc: it links dynamically under cgo}
            - {pkg: os/user, desc: it links dynamically under cgo}
            - {pkg: archive/tar, desc: it imports os/user}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/sbxkit/sbxkit]

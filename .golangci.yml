version: "2"
run:
  build-tags: [soak, fleet]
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
        # Each group may import itself and the groups before it. docs/architecture.md draws them.
        base:
          files: ["**/internal/base/**", "!$test"]
          list-mode: lax
          deny: &project [{pkg: github.com/sbxkit/sbxkit/, desc: imports run one way}]
          allow:
            - github.com/sbxkit/sbxkit/internal/base
        libraries:
          files: ["**/{snapshotfmt,rootfs,vmm,registry,templates}/**", "!**/vmmtest/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
        guest:
          files: ["**/internal/guest/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
        vm:
          files: ["**/internal/vm/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/vm
        node:
          files: ["**/internal/node/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/node
        sandbox:
          files: ["**/sandbox/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/vm
            - github.com/sbxkit/sbxkit/internal/node
            - github.com/sbxkit/sbxkit/internal/sandbox
            - github.com/sbxkit/sbxkit/sandbox
        builder:
          files: ["**/builder/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/vm
            - github.com/sbxkit/sbxkit/internal/node
            - github.com/sbxkit/sbxkit/internal/sandbox
            - github.com/sbxkit/sbxkit/sandbox
            - github.com/sbxkit/sbxkit/builder
        host:
          files: ["**/host/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/vm
            - github.com/sbxkit/sbxkit/internal/node
            - github.com/sbxkit/sbxkit/internal/sandbox
            - github.com/sbxkit/sbxkit/sandbox
        programs:
          files: ["**/internal/app/**", "**/cmd/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/sbxkit/sbxkit/internal/base
            - github.com/sbxkit/sbxkit/snapshotfmt
            - github.com/sbxkit/sbxkit/rootfs
            - github.com/sbxkit/sbxkit/vmm
            - github.com/sbxkit/sbxkit/registry
            - github.com/sbxkit/sbxkit/templates
            - github.com/sbxkit/sbxkit/internal/guest
            - github.com/sbxkit/sbxkit/internal/vm
            - github.com/sbxkit/sbxkit/internal/node
            - github.com/sbxkit/sbxkit/internal/sandbox
            - github.com/sbxkit/sbxkit/sandbox
            - github.com/sbxkit/sbxkit/builder
            - github.com/sbxkit/sbxkit/host
            - github.com/sbxkit/sbxkit/internal/app
        kubernetes:
          files: ["$all", "!**/gate/kube/**"]
          deny:
            - {pkg: k8s.io/, desc: it is slow to compile and to start; use package cluster}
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
        hosts:
          files: ["**/cmd/sbxpull/**", "!$test"]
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

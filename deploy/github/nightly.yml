# Rebuilds every template each night, and moves a tag only to a build that was
# pulled back from the store and restored. Copy it to .github/workflows/ in the
# repository that holds your templates.
#
# Variables: SBXKIT_REPOSITORY and SBXKIT_REF (where your clone of sbxkit is),
#            SBX_STORE (as s3://BUCKET/PREFIX), AWS_ROLE, AWS_REGION
# Secret:    SBX_SIGNING_KEY (the .key file from `sbxbuild keygen`)
name: Nightly templates

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      fresh:
        description: Inherit nothing from earlier builds, as after a leaked secret
        type: boolean
        default: false

permissions:
  contents: read
  id-token: write

concurrency: nightly-templates

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        template: [terminal, chromium]
        # A snapshot restores only on the kind of host that built it, so each
        # kind in the fleet needs a runner with KVM and Firecracker. Each job
        # adds its variant under the same tag.
        runner: [intel, amd]
    runs-on: [self-hosted, linux, "kvm-${{ matrix.runner }}"]
    timeout-minutes: 130
    env:
      TEMPLATE: ${{ matrix.template }}
      REF: ${{ vars.SBX_STORE }}/${{ matrix.template }}:nightly
      PROFILE: hosts/${{ matrix.runner }}.json # from `sbxpull doctor --profile`
    steps:
      - uses: actions/checkout@v5
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.SBXKIT_REPOSITORY }}
          ref: ${{ vars.SBXKIT_REF }}
          path: .sbxkit
      - uses: actions/setup-go@v6
        with:
          go-version-file: .sbxkit/go.mod
          cache-dependency-path: .sbxkit/go.sum
      - name: Install sbxkit
        run: go install -C .sbxkit ./cmd/...
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.AWS_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
          role-duration-seconds: 7800

      - name: Build, sign, verify and publish
        env:
          SBX_HOME: ${{ runner.temp }}/sbx
          SIGNING_KEY: ${{ secrets.SBX_SIGNING_KEY }}
          FRESH: ${{ inputs.fresh == true }}
        run: |
          build() {
            sbxbuild build "templates/$TEMPLATE" --push "$REF" --no-base="$FRESH" \
              --vmm firecracker --for "$PROFILE" --sign-key env://SIGNING_KEY \
              --verify --max-restore 1s --max-size 2GiB --timeout 1h \
              --report report.html --report report.json
          }
          # Status 75 is a fault that a retry may cure. No other one is.
          build || { status=$?; [ "$status" = 75 ] || exit "$status"; build; }

      - name: Prune old builds
        run: sbxbuild prune "$REF" --keep-last 14 --keep-within 14d

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.template }}-${{ matrix.runner }}
          path: |
            report.html
            report.json
            ${{ runner.temp }}/sbx/data/logs/

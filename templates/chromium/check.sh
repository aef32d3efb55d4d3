#!/bin/bash
# Runs in a restored clone. Hosts fetch first what it touches.
set -euo pipefail

fail() {
    echo "check: $1" >&2
    exit 1
}

report=$(screenshot file:///usr/local/share/sample.html /tmp/sample.png)
echo "$report"
[[ -s /tmp/sample.png && $report == *"title: Sample page"* ]] || fail "the sample page was not rendered"
for font in CJK Arabic "Color Emoji"; do
    [[ $report == *"$font"* ]] || fail "no $font font was used"
done

# A sandboxed renderer has a seccomp filter, and a pid in a namespace of its own.
renderer=$(pgrep --oldest --full -- --type=renderer) || fail "no renderer is running"
status=$(<"/proc/$renderer/status")
[[ $status =~ Seccomp:.2 && $status =~ NSpid:.[0-9]+$'\t'[0-9] ]] || fail "Chromium's sandbox is off"

#!/bin/bash
# Does once what sandboxes will do, so that they start with it in memory.
set -euo pipefail

screenshot http://127.0.0.1:9222/json/version /dev/null >/dev/null
screenshot file:///usr/local/share/sample.html /dev/null >/dev/null
{ git --version && curl --version && tmux -V; } >/dev/null

# Whatever Chromium is still doing at the snapshot, every sandbox would do again.
busy() { awk '$1 == "cpu" { print $2 + $3 + $4 }' /proc/stat; }
for _ in {1..30}; do
    before=$(busy)
    sleep 2
    (($(busy) - before > 30)) || break
done

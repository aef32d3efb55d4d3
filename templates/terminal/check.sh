#!/bin/bash
# Runs in a restored clone. Hosts fetch first what it touches.
set -euo pipefail

scratch=$(mktemp -d --tmpdir=.)
git -C "$scratch" init --quiet --initial-branch=main
[ "$(curl --silent --show-error "file://$PWD/$scratch/.git/HEAD")" = "ref: refs/heads/main" ]
[ "$(python3 -c 'print(6 * 7)')" = 42 ]
tmux -S "$scratch/tmux" new-session -d \; has-session \; kill-server
rm -rf "$scratch"
echo "bash, git, curl, python3 and tmux work"

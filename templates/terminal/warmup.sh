#!/bin/bash
# Runs each tool once, so that every sandbox starts with it in memory.
set -euo pipefail

scratch=$(mktemp -d)
git -C "$scratch" init --quiet
git -C "$scratch" -c user.name=warmup -c user.email=warmup@localhost commit --quiet --allow-empty --message warmup
git -C "$scratch" status >/dev/null
curl --silent "file://$scratch/.git/HEAD" >/dev/null
python3 -c 'import json, pathlib, re, subprocess'
# A server left running would give its sessions the environment of the build.
tmux -S "$scratch/tmux" new-session -d \; kill-server
rm -rf "$scratch"

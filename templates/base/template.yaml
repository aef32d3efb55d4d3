# What E2B's SDKs start when they name no template.
name: base
dockerfile: Dockerfile
cpus: 1
memory: 512MiB
disk: 8GiB
# Every sandbox then starts with these programs in memory.
warmup: bash -l -c 'sudo true && git --version && curl --version && python -c "import json, pathlib, re, subprocess"' >/dev/null
check: bash -l -c '[ "$(sudo id -u)" = 0 ] && [ "$(python -c "print(6 * 7)")" = 42 ]'

# "sbxbuild lint" checks this file, and "sbxbuild build" builds it.
dockerfile: Dockerfile
cpus: 1
memory: 1GiB

# Left running in every sandbox. "image" runs the Dockerfile's ENTRYPOINT and CMD.
# If those are a server, turn this on: while it is off, no sandbox starts with it warm.
# start: image

# The build waits for this after start. "image" waits for the Dockerfile's HEALTHCHECK.
# ready: {http: "http://127.0.0.1:8080/"}

# Runs before the snapshot. What it reads is in memory in every sandbox.
# warmup: python3 -c "import json"

# Runs in a restored clone, and must succeed. Have it do what a sandbox does first.
# check: python3 --version

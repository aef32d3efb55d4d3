FROM debian:bookworm-slim

# A base that has these packages already needs no network.
RUN <<EOF
set -eu
packages="bash ca-certificates curl git procps python3 tmux"
if ! dpkg -s $packages >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages
    apt-get clean
    rm -rf /var/lib/apt/lists/*
fi
EOF

ENV LANG=C.UTF-8
WORKDIR /workspace
CMD ["bash"]

FROM debian:bookworm-slim

# A base that has these packages already needs no network.
RUN <<EOF
set -eu
packages="bash ca-certificates curl git procps python3 tmux
    chromium fontconfig fonts-noto-cjk fonts-noto-color-emoji fonts-noto-core"
if ! dpkg -s $packages >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages
    apt-get clean
    rm -rf /var/lib/apt/lists/*
fi
# Without this cache, the first page in each sandbox waits for every font to be read.
fc-cache --system-only
# Chromium's own sandbox needs a user other than root.
useradd --create-home --uid 1000 --shell /bin/bash browser
EOF

COPY --chmod=755 start-chromium screenshot /usr/local/bin/
COPY --chmod=644 sample.html /usr/local/share/

ENV LANG=C.UTF-8
USER browser
WORKDIR /home/browser
EXPOSE 9222
CMD ["start-chromium"]

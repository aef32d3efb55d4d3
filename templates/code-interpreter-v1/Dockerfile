FROM debian:bookworm-slim

ENV LANG=C.UTF-8 PIP_BREAK_SYSTEM_PACKAGES=1
COPY requirements.txt /opt/interpreter/

# A base that has Python and its packages already needs no network.
RUN <<EOT
set -eu
if ! ls -d /usr/local/lib/python3*/*-packages/pandas >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends bash ca-certificates curl git procps python3 python3-pip python3-venv sudo
    apt-get clean
    rm -rf /var/lib/apt/lists/*
    pip install --no-cache-dir --requirement /opt/interpreter/requirements.txt
fi
id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user
mkdir -p /etc/sudoers.d
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
ln -sf python3 /usr/bin/python
EOT

COPY kernel.py server.py /opt/interpreter/
USER user
WORKDIR /home/user
# For templates that the gateway builds on this one.
HEALTHCHECK CMD ["curl", "--fail", "--silent", "http://127.0.0.1:49999/health"]
CMD ["bash"]

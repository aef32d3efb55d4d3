FROM debian:bookworm-slim

# A base that has these packages already needs no network.
RUN <<END
set -eu
packages="bash ca-certificates curl git procps python3 python3-pip python3-venv sudo"
if ! dpkg -s $packages >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages
    apt-get clean
    rm -rf /var/lib/apt/lists/*
fi
useradd --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
ln -s python3 /usr/bin/python
# A sandbox is thrown away, so pip may install beside the system's packages.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
END

ENV LANG=C.UTF-8
USER user
WORKDIR /home/user
CMD ["bash"]

name: chromium
dockerfile: Dockerfile
cpus: 2
memory: 1GiB
disk: 8GiB
shm: 512MiB
start: image
ready: {http: "http://127.0.0.1:9222/json/version", timeout: 10m}
warmup: ./warmup.sh
check: ./check.sh

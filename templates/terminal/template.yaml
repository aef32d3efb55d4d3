name: terminal
dockerfile: Dockerfile
cpus: 1
memory: 1GiB
disk: 8GiB
warmup: ./warmup.sh
check: ./check.sh

name: code-interpreter-v1
dockerfile: Dockerfile
cpus: 1
memory: 1GiB
disk: 8GiB
start: {run: [python3, /opt/interpreter/server.py], user: root}
ready: {http: "http://127.0.0.1:49999/health", timeout: 20m}
# The kernel started before the sandbox had its variables.
on_restore: {run: [cp, /proc/self/environ, /run/interpreter/environ], user: root}
check: ./check.sh

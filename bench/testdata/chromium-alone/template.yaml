# A first recipe: no warm-up, no fonts and no tuned flags.
name: chromium-alone
from: debian:bookworm-slim
cpus: 2
memory: 1GiB
start: chromium --headless --no-sandbox --disable-gpu --remote-debugging-port=9222 about:blank
ready: {http: "http://127.0.0.1:9222/json/version", timeout: 10m}
check: curl -sf http://127.0.0.1:9222/json/version

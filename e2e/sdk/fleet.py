"""Drives a fleet with E2B's Python SDK. e2e/fleet_test.go runs one scenario at a time."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import e2b
import httpx
from e2b import Sandbox, Template

GATEWAYS = os.environ["GATEWAYS"].split()
ECHO = os.environ["ECHO"]
PATIENCE = 300
HOUR = 3600
TOKEN = "a-value-that-no-guest-sees"
RULES: Any = {"deny_out": ["0.0.0.0/0"], "allow_out": [ECHO], "rules": {ECHO: [{"transform": {"headers": {"X-Token": TOKEN}}}]}}


def ask(*words: str) -> str:
    """Has the test do something to the fleet."""
    print(*words, flush=True)
    return input()


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)


def equal(got: object, want: object) -> None:
    assert got == want, f"got {got!r}, want {want!r}"


def refused(do: Callable[[], object], words: str) -> None:
    try:
        do()
    except (e2b.SandboxException, e2b.ServiceBusyException) as failure:
        assert words in str(failure), failure
    else:
        raise AssertionError(f"no failure that says {words!r}")


def through(gateway: int) -> dict[str, Any]:
    return {"api_url": GATEWAYS[gateway], "sandbox_url": GATEWAYS[gateway], "request_timeout": PATIENCE}


def create(gateway: int = 0, template: str = "base", **options: Any) -> Sandbox:
    box: Sandbox = Sandbox.create(template, timeout=HOUR, **through(gateway), **options)
    return box


def connect(box: Sandbox, gateway: int) -> Sandbox:
    same: Sandbox = Sandbox.connect(box.sandbox_id, timeout=HOUR, **through(gateway))
    return same


def sh(box: Sandbox, script: str) -> str:
    return str(box.commands.run(script, timeout=PATIENCE).stdout).strip()


def listed(gateway: int = 0) -> dict[str, str]:
    pages, states = Sandbox.list(limit=2, **through(gateway)), {}
    while pages.has_next:
        states.update({info.sandbox_id: info.state.value for info in pages.next_items()})
    return states


def node_of(box: Sandbox) -> str:
    node, state = ask("where", sh(box, "hostname")).split(":")
    equal(state, "running")
    return node


def spread(nodes: set[str], gateway: int = 0, **options: Any) -> dict[str, Sandbox]:
    """Returns a new sandbox on each of these nodes."""
    boxes: dict[str, Sandbox] = {}

    def place() -> bool:
        box = create(gateway, **options)
        node = node_of(box)
        if node not in nodes or boxes.setdefault(node, box) is not box:
            box.kill()
        return len(boxes) == len(nodes)

    eventually(place)
    return boxes


class Load:
    """Keeps sandboxes busy, and makes and ends others. No call may fail, or be made twice."""

    def __init__(self, boxes: list[Sandbox], gateway: int) -> None:
        self.ending = threading.Event()
        self.churning = threading.Lock()
        self.counts = [0] * (len(boxes) + 1)
        pool = ThreadPoolExecutor(len(self.counts))
        self.work = [pool.submit(self.use, i, box) for i, box in enumerate(boxes)] + [pool.submit(self.churn, gateway)]

    def use(self, i: int, box: Sandbox) -> None:
        sh(box, ">count")
        while not self.ending.wait(0.3):
            equal(sh(box, "echo >>count; wc -l <count"), str(self.counts[i] + 1))
            box.files.write("large", str(self.counts[i]) * 100_000)
            self.counts[i] += 1

    def churn(self, gateway: int) -> None:
        while not self.ending.wait(0.3):
            with self.churning:
                box = create(gateway)
                equal(sh(box, "echo hello"), "hello")
                assert box.kill()
            self.counts[-1] += 1

    def goes_on(self) -> None:
        before = list(self.counts)
        eventually(lambda: any(w.done() for w in self.work) or all(now > then + 1 for now, then in zip(self.counts, before)))
        for work in self.work:
            if work.done():
                work.result()


@contextmanager
def load(boxes: list[Sandbox], gateway: int = 0) -> Iterator[Load]:
    running = Load(boxes, gateway)
    try:
        running.goes_on()
        yield running
        running.goes_on()
    finally:
        running.ending.set()
    for work in running.work:
        work.result()
    print(f"under load: {sum(running.counts[:-1])} commands and uploads, {running.counts[-1]} creates, no failure", file=sys.stderr)


def tour() -> None:
    calls = ask("calls")
    boxes = spread({"a", "b", "c"})
    box = connect(boxes["a"], 1)
    equal(listed(1), {b.sandbox_id: "running" for b in boxes.values()})
    data = os.urandom(3 << 20)
    box.files.write("data", data)
    assert box.files.read("data", format="bytes") == data
    assert httpx.get(box.download_url("data", use_signature_expiration=HOUR), timeout=PATIENCE).content == data
    equal(httpx.get(GATEWAYS[0], headers={"Host": box.get_host(8080)}, timeout=PATIENCE).text, "served\n")
    box.pause()
    equal(listed()[box.sandbox_id], "paused")
    box = connect(box, 0)
    equal(ask("calls"), calls)

    snapshot = box.create_snapshot(name="mine").snapshot_id
    for clone in spread({"b", "c"}, 1, template="mine").values():
        assert clone.files.read("data", format="bytes") == data
    answer = ask("share", snapshot)
    assert answer.startswith("0 ") and "sign" in answer, answer
    assert Sandbox.delete_snapshot(snapshot, **through(1))

    other = ask("key", "limited --max-sandboxes 2")
    pair = [create(api_key=other) for _ in range(2)]
    refused(lambda: create(api_key=other), "its limit is 2")
    refused(lambda: Sandbox.get_info(box.sandbox_id, api_key=other, **through(0)), "not found")
    for one in pair:
        one.kill()


def build() -> None:
    with tempfile.TemporaryDirectory() as files:
        with open(files + "/page", "w") as page:
            page.write("copied")
        steps = Template(file_context_path=files).from_template("base").copy("page", "page").run_cmd("cat page >built")
        Template.build(steps, "site", cpu_count=1, memory_mb=192, **through(1))
    for box in spread({"a", "b", "c"}, template="site").values():
        equal(sh(box, "cat built"), "copied")


def drain() -> None:
    boxes = spread({"a", "b"})
    ruled, paused, rebooted = (spread({"a"}, **options)["a"] for options in ({"network": RULES, "envs": {"KEPT": "yes"}}, {}, {}))
    sleeper = ruled.commands.run("sleep 9999", background=True, timeout=0)
    sleeper.disconnect()
    identity = f"hostname; echo $KEPT; wget -qO- http://{ECHO}; cat /usr/local/share/ca-certificates/sbxkit.crt || true"
    before, names = sh(ruled, identity), [sh(box, "hostname") for box in (boxes["a"], ruled, paused, rebooted)]
    assert f"yes\n{len(TOKEN)}" in before, before
    for box in paused, rebooted:
        sh(box, "echo work >file")
    paused.pause()
    rebooted.pause(keep_memory=False)
    with load([boxes["a"], spread({"a"}, network=RULES)["a"], connect(boxes["b"], 1)]):
        ask("stop", "a")
    equal([ask("where", name) for name in names[1:]], ["", "", ""])
    equal([listed(1)[box.sandbox_id] for box in (ruled, paused)], ["running", "paused"])

    with ThreadPoolExecutor(2) as pool:
        twins = list(pool.map(lambda gateway: connect(ruled, gateway), (0, 1)))
    assert node_of(twins[0]) != "a"
    equal(sh(ruled, identity), before)
    assert sleeper.pid in [process.pid for process in twins[1].commands.list()]
    for box in paused, rebooted:
        equal(sh(connect(box, 1), "cat file"), "work")

    ask("mend")
    ask("stop", node_of(ruled))
    equal(sh(ruled, identity), before)


def cordon() -> None:
    mover, stayer = (spread({"b"}, **options)["b"] for options in ({}, {"network": RULES}))
    sh(stayer, f"echo {TOKEN} >leaked")
    name = sh(stayer, "hostname")
    with load([mover], 1):
        ask("cordon", "b")
        eventually(lambda: name in ask("events", "b"))
        equal(ask("where", name), "b:paused")
        eventually(lambda: node_of(mover) != "b")
    equal(sh(stayer, "cat leaked"), TOKEN)
    equal(node_of(stayer), "b")
    assert "b" not in [node_of(create()) for _ in range(4)]


def killed_node() -> None:
    boxes = spread({"a", "c"})
    sh(boxes["c"], "echo work >file")
    with load([boxes["a"]]) as running:
        with running.churning:  # the calls for a sandbox of the killed node's fail, as they must
            ask("kill", "c")
        running.goes_on()
        assert boxes["a"].sandbox_id in listed()
        refused(lambda: boxes["c"].get_info(), "does not answer")
        ask("mend")
    equal(sh(boxes["c"], "cat file"), "work")
    equal(node_of(boxes["c"]), "c")


def killed_gateway() -> None:
    box = create(0)
    sleeper = box.commands.run("sleep 9999", background=True, timeout=0)
    with load([create(1)], 1):
        ask("kill", "0")
        assert sleeper.pid in [process.pid for process in connect(box, 1).commands.list()]
        ask("mend")
    equal(sh(box, "echo back"), "back")


def no_api_server() -> None:
    boxes = spread({"a", "b", "c"})
    ask("stop", "b")
    sh(boxes["b"], "echo moved >file")
    ask("mend")
    with load([boxes["a"], connect(boxes["b"], 1), boxes["c"]]) as running:
        ask("stop-api")
        try:
            running.goes_on()
            equal(sh(create(1), "echo new"), "new")
            assert all(box.sandbox_id in listed(1) for box in boxes.values())
        finally:
            ask("start-api")


def main() -> None:
    def known(gateway: str) -> bool:
        return httpx.get(gateway + "/sandboxes", headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=PATIENCE).is_success

    eventually(lambda: all(map(known, GATEWAYS)))
    try:
        {do.__name__: do for do in (tour, build, drain, cordon, killed_node, killed_gateway, no_api_server)}[sys.argv[1].replace("-", "_")]()
    finally:
        ask("mend")
        for sandbox_id in listed():
            Sandbox.kill(sandbox_id, **through(0))
    eventually(lambda: not listed() and ask("records") == "0")


main()

"""Drives a gateway with E2B's Python SDK. e2e/gatesdk_test.go runs it."""

import asyncio
import os
import socket
import time
import unittest
from collections.abc import Callable
from typing import Any, ClassVar
from urllib.parse import urlsplit

import e2b
import httpx
from e2b import Sandbox
from websockets.sync.client import connect

URL = os.environ["E2B_API_URL"]
ECHO, SECOND, CLOSED = (os.environ[name] for name in ("ECHO", "SECOND", "CLOSED"))
PATIENCE = 300

# Answers a WebSocket's first message in capitals, and anything else with its own headers.
SERVER = r"""
import base64, hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self) -> None:
        key = self.headers["Sec-WebSocket-Key"]
        if not key:
            text = f"{self.path}\n{self.headers}".encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))
            return
        accept = base64.b64encode(hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept)
        size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        self.wfile.write(bytes([129, size]) + bytes(b ^ mask[i % 4] for i, b in enumerate(self.rfile.read(size))).upper())
        self.close_connection = True
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def visit(box: Sandbox, port: int, path: str = "/", **headers: str) -> httpx.Response:
    return httpx.get(URL + path, headers={"Host": box.get_host(port), **headers}, timeout=PATIENCE)


def sh(box: Sandbox, script: str, **options: Any) -> str:
    return str(box.commands.run(script, **{"timeout": PATIENCE, **options}).stdout).strip()


class OneSandbox(unittest.TestCase):
    box: ClassVar[Sandbox]

    @classmethod
    def setUpClass(cls) -> None:
        cls.box = Sandbox.create(
            timeout=3600, envs={"ALL": "a b=c"}, metadata={"a&b": "100% é+="}, request_timeout=PATIENCE,
            network={"mask_request_host": "inner:${PORT}"},
        )
        cls.addClassCleanup(cls.box.kill)

    def test_commands(self) -> None:
        box = self.box
        self.assertEqual(sh(box, 'echo "$ALL $ONE $PWD $E2B_SANDBOX_ID"; sudo id -un', envs={"ONE": "1"}), f"a b=c 1 /home/user {box.sandbox_id}\nroot")
        box.files.make_dir("~/below")
        self.assertEqual(sh(box, "pwd", cwd="below"), "/home/user/below")
        self.assertEqual(sh(box, "id -un; pwd", cwd="~", user="root"), "root\n/root")
        with self.assertRaises(e2b.CommandExitException) as failure:
            sh(box, "echo no >&2; exit 3")
        self.assertEqual((failure.exception.exit_code, failure.exception.stderr), (3, "no\n"))
        for wrong in ({"cwd": "/missing"}, {"cwd": "missing"}, {"user": "nobody-here"}):
            self.assertRaises(e2b.InvalidArgumentException, sh, box, "true", **wrong)
        self.assertRaises(e2b.TimeoutException, sh, box, "sleep 987", timeout=1)
        eventually(lambda: all("sleep 987" not in p.args for p in box.commands.list()))

    def test_a_process_outlives_its_stream(self) -> None:
        first = self.box.commands.run("tr a-z A-Z", background=True, stdin=True, timeout=0)
        first.disconnect()
        second = self.box.commands.connect(first.pid, timeout=PATIENCE)
        second.send_stdin("quiet")
        second.close_stdin()
        self.assertEqual(second.wait().stdout, "QUIET")
        sleeper = self.box.commands.run("sleep 999", background=True, timeout=0)
        self.assertTrue(sleeper.kill())
        with self.assertRaises(e2b.CommandExitException) as failure:
            sleeper.wait()
        self.assertEqual(failure.exception.exit_code, -1)
        self.assertFalse(sleeper.kill())

    def test_terminal(self) -> None:
        screen = bytearray()
        terminal = self.box.pty.create(e2b.PtySize(rows=10, cols=40), timeout=PATIENCE)
        self.box.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=111))
        self.box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=screen.extend)
        self.assertIn(b"33 111", screen)

    def test_files(self) -> None:
        files, data = self.box.files, os.urandom(300_000)
        files.write("tree/a b/é.bin", data, gzip=True, metadata={"Kind": "noise"})
        files.write_files([{"path": "tree/x/1", "data": "one"}, {"path": "/home/user/tree/x/2", "data": ""}])
        self.assertEqual(files.read("tree/a b/é.bin", format="bytes"), data)
        info = files.rename("tree/a b/é.bin", "tree/moved")
        self.assertEqual((info.path, info.size, info.owner, info.permissions, info.metadata), ("/home/user/tree/moved", len(data), "user", "-rw-r--r--", {"kind": "noise"}))
        self.assertEqual([e.name for e in files.list("tree", depth=2)], ["a b", "moved", "x", "1", "2"])
        self.assertEqual((files.read("tree/x/2"), files.make_dir("tree/x")), ("", False))
        self.assertRaises(e2b.InvalidArgumentException, files.make_dir, "tree/moved")
        self.assertRaises(e2b.InvalidArgumentException, files.read, "tree")
        files.remove("tree")
        self.assertRaises(e2b.FileNotFoundException, files.read, "tree/moved")

    def test_signed_urls(self) -> None:
        up, down = self.box.upload_url("signed.html"), self.box.download_url("signed.html", use_signature_expiration=3600)
        httpx.post(up, files={"file": b"0123456789"}, timeout=PATIENCE).raise_for_status()
        part = httpx.get(down, headers={"Range": "bytes=2-4"}, timeout=PATIENCE)
        self.assertEqual((part.status_code, part.text, part.headers["Content-Security-Policy"]), (206, "234", "sandbox"))
        expired = self.box.download_url("signed.html", use_signature_expiration=-5)
        for refused in (httpx.get(up), httpx.post(down), httpx.get(down.replace("signed.html", "other")), httpx.get(expired)):
            self.assertEqual(refused.status_code, 401)

    def test_watches(self) -> None:
        self.box.files.make_dir("watched")
        watch = self.box.files.watch_dir("watched", recursive=True)
        self.box.files.write("watched/new", "text")
        self.assertEqual([(e.type.value, e.name) for e in watch.get_new_events()], [("create", "new"), ("chmod", "new"), ("write", "new")])
        self.assertEqual(watch.get_new_events(), [])
        watch.stop()

        async def streamed() -> e2b.FilesystemEvent:
            box = await e2b.AsyncSandbox.connect(self.box.sandbox_id)
            events: asyncio.Queue[e2b.FilesystemEvent] = asyncio.Queue()
            stream = await box.files.watch_dir("watched", on_event=events.put_nowait)
            await box.files.remove("watched/new")
            event = await asyncio.wait_for(events.get(), PATIENCE)
            await stream.stop()
            return event

        self.assertEqual(asyncio.run(streamed()).type, e2b.FilesystemEventType.REMOVE)

    def test_ports(self) -> None:
        self.assertIn("port is not open", visit(self.box, 8000).text)
        self.box.files.write("server.py", SERVER)
        self.box.commands.run("python server.py", background=True, timeout=0)
        eventually(lambda: visit(self.box, 8000).is_success)
        self.assertRegex(visit(self.box, 8000, "/a//%2F?x;y").text, r"^/a//%2F\?x;y\nHost: inner:8000\n")
        by_header = httpx.get(URL + "/sandboxes", headers={"E2b-Sandbox-Id": self.box.sandbox_id, "E2b-Sandbox-Port": "8000"})
        self.assertRegex(by_header.text, "^/sandboxes\n")
        door = socket.create_connection(("127.0.0.1", urlsplit(URL).port or 80))
        with connect(f"ws://{self.box.get_host(8000)}/", sock=door, proxy=None, open_timeout=PATIENCE, close_timeout=0) as channel:
            channel.send("hello")
            self.assertEqual(channel.recv(PATIENCE), "HELLO")

    def test_listing_and_metrics(self) -> None:
        def found(**metadata: str) -> list[str]:
            return [s.sandbox_id for s in Sandbox.list(e2b.SandboxQuery(metadata=metadata)).next_items()]

        self.assertEqual((found(**{"a&b": "100% é+="}), found(**{"a&b": "other"})), ([self.box.sandbox_id], []))
        eventually(self.box.get_metrics)
        metric = self.box.get_metrics()[-1]
        self.assertTrue(0 < metric.mem_used < metric.mem_total <= 512 << 20, metric)

    def test_network(self) -> None:
        def reach() -> list[str]:
            return sh(self.box, f"for host in {ECHO} {SECOND} {CLOSED}; do curl -s http://$host || printf refused; echo; done").split("\n")

        self.assertEqual(reach(), ["got ", "hello", "refused"])
        self.box.update_network({
            "deny_out": ["0.0.0.0/0"], "allow_out": [ECHO, CLOSED],
            "rules": {ECHO: [{"transform": {"headers": {"X-Token": "hunter2"}}}]},
        })
        self.assertEqual(reach(), ["got hunter2", "refused", "refused"])
        self.assertNotIn("hunter2", str(self.box.get_info()))
        self.box.pause()
        self.box.connect(timeout=3600)
        self.assertEqual(reach(), ["got hunter2", "refused", "refused"])
        self.box.update_network({"allow_internet_access": False})
        self.assertEqual(reach(), ["refused"] * 3)

    def test_what_is_not_served(self) -> None:
        self.assertRaisesRegex(Exception, "501.*does not serve", e2b.Volume.create, "data")
        self.assertRaisesRegex(Exception, "was not found", Sandbox.create, "missing")


class Lifecycle(unittest.TestCase):
    """Its template, busybox, serves on port 8080."""

    def create(self, template: str = "busybox", **options: Any) -> Sandbox:
        box = Sandbox.create(template, **{"timeout": 3600, "request_timeout": PATIENCE, **options})
        self.addCleanup(box.kill)
        return box

    def test_forks_and_snapshots(self) -> None:
        box = self.create()
        box.files.write("note", "parent")
        forks = [fork for fork in box.fork(count=2, timeout=3600) if isinstance(fork, Sandbox)]
        forks[0].files.write("note", "child")
        self.assertEqual([b.files.read("note") for b in (box, *forks)], ["parent", "child", "parent"])
        pages, listed = Sandbox.list(limit=2), list[str]()
        while pages.has_next:
            listed += [s.sandbox_id for s in pages.next_items()]
        self.assertEqual(listed, [b.sandbox_id for b in (forks[1], forks[0], box)])
        snapshot = forks[0].create_snapshot(name="Kept")
        self.assertEqual([fork.kill() for fork in forks * 2], [True, True, False, False])
        self.assertEqual([s.snapshot_id for s in Sandbox.list_snapshots(name="kept").next_items()], [snapshot.snapshot_id])
        clone = self.create("kept")
        self.assertEqual([Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)], [True, False])
        orphan = clone.create_snapshot().snapshot_id
        self.addCleanup(Sandbox.delete_snapshot, orphan)
        self.assertEqual(self.create(orphan).files.read("note"), "child")
        clone.pause()
        self.assertEqual(clone.connect().files.read("note"), "child")

    def test_a_pause_without_memory_boots_and_starts_again(self) -> None:
        box, boot_id = self.create(), "/proc/sys/kernel/random/boot_id"
        before = [box.files.read(boot_id), box.files.read("/proc/sys/kernel/hostname")]
        box.files.write("disk", "kept")
        box.files.write("/dev/shm/memory", "lost")
        self.assertEqual([box.pause(keep_memory=False), box.pause(), box.is_running()], [True, False, False])
        box.connect(request_timeout=PATIENCE)
        self.assertNotEqual(box.files.read(boot_id), before[0])
        self.assertEqual([box.files.read("/proc/sys/kernel/hostname"), box.files.read("disk"), box.files.exists("/dev/shm/memory")], [before[1], "kept", False])
        eventually(lambda: visit(box, 8080).text == "served\n")
        snapshot = box.create_snapshot().snapshot_id
        self.addCleanup(Sandbox.delete_snapshot, snapshot)
        self.assertEqual(self.create(snapshot).files.read(boot_id), box.files.read(boot_id))

    def test_timeouts_and_private_ports(self) -> None:
        box = self.create(lifecycle={"on_timeout": "pause", "auto_resume": True}, network={"allow_public_traffic": False})
        ends = box.get_info().end_at
        self.assertEqual(box.connect(timeout=5).get_info().end_at, ends)
        box.set_timeout(0)
        self.assertEqual(visit(box, 8080).status_code, 403)
        self.assertEqual(box.get_info().state, e2b.SandboxState.PAUSED)
        self.assertEqual(visit(box, 8080, **{"E2B-Traffic-Access-Token": box.traffic_access_token or ""}).text, "served\n")
        self.assertEqual(box.get_info().state, e2b.SandboxState.RUNNING)

    def test_a_sandbox_ends_under_its_command(self) -> None:
        box = self.create("base")
        command = box.commands.run("sleep 999", background=True, timeout=0)
        box.set_timeout(0)
        self.assertRaises(e2b.TimeoutException, command.wait)
        self.assertFalse(box.is_running())
        self.assertRaises(e2b.SandboxNotFoundException, box.get_info)


if __name__ == "__main__":
    unittest.main()

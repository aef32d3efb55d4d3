"""Serves e2b-code-interpreter's calls on the guest's loopback: cells, and the contexts that they run in."""

import codecs
import contextlib
import json
import os
import select
import signal
import socket
import socketserver
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

import kernel

PORT = 49999
HOME = "/home/user"
MAX_REQUEST = 64 << 20
# How long a cell whose client has gone may ignore its interrupt, before its kernel is replaced.
INTERRUPT_GRACE = 30


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


def line_of(**event: object) -> bytes:
    return json.dumps(event).encode() + b"\n"


class Kernel:
    """The server's side of one kernel process."""

    spawner: socket.socket
    spawning = threading.Lock()

    def __init__(self, cwd: str) -> None:
        self.channel, far = socket.socketpair()
        (stdout, stdout_far), (stderr, stderr_far) = os.pipe(), os.pipe()
        with self.spawning, far:
            socket.send_fds(self.spawner, [os.fsencode(cwd)], [far.fileno(), stdout_far, stderr_far])
            os.close(stdout_far)
            os.close(stderr_far)
            self.pid = int(self.spawner.recv(32))
        decoder = codecs.getincrementaldecoder("utf-8")
        self.streams = {stdout: ("stdout", decoder("replace")), stderr: ("stderr", decoder("replace"))}
        # What is printed between cells is dropped.
        self.sink: Callable[[bytes], None] | None = None
        self.idle = threading.Event()
        self.alive = True
        threading.Thread(target=self.pump, daemon=True).start()

    def emit(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # execute notices that the client has gone
            if sink := self.sink:
                sink(line)

    def pass_output(self, descriptor: int) -> None:
        name, decoder = self.streams[descriptor]
        data = os.read(descriptor, 1 << 20)  # all that a pipe holds
        if text := decoder.decode(data):
            self.emit(line_of(type=name, text=text, timestamp=time.time_ns()))
        if not data:
            del self.streams[descriptor]
            os.close(descriptor)

    def pump(self) -> None:
        pending = bytearray()
        with contextlib.suppress(ConnectionError):
            while True:
                has_events = self.channel in select.select([self.channel, *self.streams], [], [])[0]
                data = self.channel.recv(1 << 20) if has_events else b""
                # What was printed before an event goes before it.
                for descriptor in select.select(list(self.streams), [], [], 0)[0]:
                    self.pass_output(descriptor)
                if has_events and not data:
                    break
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        self.pass_event(bytes(line) + b"\n")
        self.alive = False
        self.emit(line_of(type="error", name="KernelDied", traceback="",
                          value="the kernel ended, perhaps for lack of memory: the next cell gets a new one"))
        self.idle.set()
        self.channel.close()
        for descriptor in self.streams:
            os.close(descriptor)

    def pass_event(self, line: bytes) -> None:
        if line == kernel.END:
            self.sink = None
            self.idle.set()
        else:
            self.emit(line)

    def execute(self, cell: bytes, sink: Callable[[bytes], None], abandoned: Callable[[], bool]) -> None:
        self.idle.clear()
        self.sink = sink
        with contextlib.suppress(OSError):  # pump reports a kernel's end
            self.channel.sendall(cell)
        while self.alive and not self.idle.wait(0.25):
            if abandoned():
                self.signal(signal.SIGINT)
                if not self.idle.wait(INTERRUPT_GRACE):
                    self.kill()
        self.idle.wait(1)  # for pump to say that a killed kernel has ended
        self.sink = None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(OSError):
                self.channel.shutdown(socket.SHUT_RDWR)
            self.signal(signal.SIGKILL)


class Context:
    def __init__(self, cwd: str) -> None:
        os.makedirs(cwd, exist_ok=True)
        self.id, self.cwd, self.kernel = str(uuid.uuid4()), cwd, Kernel(cwd)
        self.turn = threading.Lock()
        contexts[self.id] = self

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": "python", "cwd": self.cwd}

    @contextlib.contextmanager
    def take(self) -> Iterator[Kernel]:
        with self.turn:
            if not self.kernel.alive:
                os.makedirs(self.cwd, exist_ok=True)
                self.kernel = Kernel(self.cwd)
            yield self.kernel


contexts: dict[str, Context] = {}


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise Refusal(404, f"context {context_id} was not found")
    return contexts[context_id]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    default: Context

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def route(self) -> None:
        try:
            self.body = self.read_body()
            if self.field("language", str, "python").lower() != "python":
                raise Refusal(400, "this template runs only Python: run other programs as commands")
            match self.command, *self.path.partition("?")[0].strip("/").split("/"):
                case "GET", "health":
                    self.reply(200, "OK")
                case "POST", "execute":
                    self.execute()
                case "GET", "contexts":
                    self.reply(200, [context.describe() for context in list(contexts.values())])
                case "POST", "contexts":
                    self.reply(200, self.create().describe())
                case "POST", "contexts", context_id, "restart":
                    find(context_id).kernel.kill()
                    self.reply(200, None)
                case "DELETE", "contexts", context_id:
                    find(context_id).kernel.kill()
                    if context_id != self.default.id:
                        contexts.pop(context_id, None)
                    self.reply(200, None)
                case _:
                    raise Refusal(404, f"{self.command} {self.path} is not served")
        except Refusal as refusal:
            self.close_connection = True
            self.reply(refusal.status, {"code": refusal.status, "message": refusal.message})

    do_GET = do_POST = do_DELETE = route

    def read_body(self) -> dict[str, object]:
        if "Transfer-Encoding" in self.headers:
            raise Refusal(411, "the request needs a Content-Length")
        try:
            size = int(self.headers.get("Content-Length", "0"))
            if not 0 <= size <= MAX_REQUEST:
                raise Refusal(413, "the request is larger than 64 MiB: upload data as a file")
            body = json.loads(self.rfile.read(size) or b"{}")
        except ValueError as error:
            raise Refusal(400, f"the request is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "the request is not a JSON object")
        return body

    def field(self, name: str, kind: type, default: object) -> Any:
        value = self.body.get(name) or default
        if not isinstance(value, kind):
            raise Refusal(400, f"{name} is not a {kind.__name__}")
        return value

    def create(self) -> Context:
        try:
            return Context(os.path.join(HOME, self.field("cwd", str, HOME)))
        except (OSError, ValueError) as error:
            raise Refusal(400, f"the context cannot start there: {error}") from None

    def reply(self, status: int, value: object) -> None:
        data = json.dumps(value).encode()
        self.begin(status, "Content-Length", str(len(data)))
        self.wfile.write(data)

    def begin(self, status: int, framing: str, value: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header(framing, value)
        self.end_headers()

    def execute(self) -> None:
        cell = line_of(code=self.field("code", str, ""), variables=self.field("env_vars", dict, {}))
        context = find(self.field("context_id", str, self.default.id))
        self.begin(200, "Transfer-Encoding", "chunked")
        with context.take() as running, contextlib.suppress(OSError):
            if not self.abandoned():
                running.execute(cell, self.send_chunk, self.abandoned)
            self.send_chunk(b"")

    def send_chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def abandoned(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        return bool(poll.poll(0))


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


def main() -> None:
    kernel.ENVIRON.parent.mkdir(mode=0o700, exist_ok=True)
    # Kernels are forked from a process that has no thread and no client's connection.
    Kernel.spawner, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        Kernel.spawner.close()
        kernel.spawn_kernels(far)
    far.close()
    Handler.default = Context(HOME)
    # A forked process takes a fault for each page that it first touches. The snapshot has them behind it.
    cell = line_of(code=kernel.WARM_UP + "get_ipython().reset(); get_ipython().execution_count = 1", variables={})
    Handler.default.kernel.execute(cell, lambda _: None, lambda: False)
    Server(("127.0.0.1", PORT), Handler).serve_forever()


if __name__ == "__main__":
    main()

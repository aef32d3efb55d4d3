"""Runs cells in IPython. Each context is a process, forked from one that has done the imports.

A kernel reads a line of JSON for each cell from its socket, and answers with a line for each
result or error, and then END. What the cell prints goes to descriptors 1 and 2.
"""

import base64
import gc
import io
import json
import os
import random
import signal
import socket
import ssl
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

END = b'{"type": "end_of_execution"}\n'
# The template's on_restore copies each clone's variables here.
ENVIRON = Path("/run/interpreter/environ")
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
WARM_UP = """
import pandas as pd, matplotlib.pyplot as plt
frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})
frame.plot(title="warm"); plt.show()
frame.groupby("a").sum().describe()
"""


class Results(DisplayHook):
    """Sends the value of a cell's last expression."""

    def __call__(self, result: object = None) -> None:
        if result is not None and not self.quiet():
            self.update_user_ns(result)
            data, _ = self.compute_format_data(result)
            self.shell.send_result(data, is_main_result=True, **plain_forms(result))


class Displays(DisplayPublisher):
    """Sends what display() and plt.show() are given."""

    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.send_result(data, is_main_result=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


def plain_forms(value: object) -> dict[str, object]:
    """Returns what a client can use of a value without parsing its text."""
    if isinstance(value, str):
        return {"text": value}
    try:
        if isinstance(value, pd.DataFrame):
            table: Any = value
            columns = json.loads(table.reset_index(drop=True).to_json(date_format="iso"))
            return {"data": {name: list(column.values()) for name, column in columns.items()}}
        if isinstance(value, (dict, list)):
            return {"json": json.loads(json.dumps(value, allow_nan=False))}
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass  # it has no such form
    return {}


def as_json(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else repr(value)


class Shell(InteractiveShell):
    channel: socket.socket | None = None
    # Whether an interrupt has a cell to end.
    busy = False
    machine = b""
    given: dict[bytes, bytes] = {}

    def send(self, **event: object) -> None:
        line = json.dumps(event, default=as_json).encode() + b"\n"
        if self.channel:
            flush()
            self.channel.sendall(line)

    def send_result(self, data: dict[str, Any], /, **more: object) -> None:
        known = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
        extra = {kind: value for kind, value in data.items() if kind not in FORMATS}
        if data:
            self.send(type="result", extra=extra, **{**known, **more})

    def showtraceback(self, *_: object, **__: object) -> None:
        error = sys.exc_info()[1]
        if error is not None:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("IPython."):
                frames = frames.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            self.send(type="error", name=type(error).__name__, value=str(error), traceback=text)

    showsyntaxerror = showindentationerror = showtraceback

    def _format_exception_for_storage(self, *_: object, **__: object) -> dict[str, str]:
        """Spares IPython's coloured traceback, which takes far longer than most cells, for a history that is off."""
        return {}

    def show_usage_error(self, error: Exception) -> None:
        self.send(type="error", name=type(error).__name__, value=str(error), traceback="")

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def system(self, command: str) -> None:
        flush()
        self.system_raw(command)

    def follow_clone(self) -> None:
        """Gives a new process, or a new clone of the sandbox, its own seeds and its variables."""
        machine = Path("/etc/machine-id").read_bytes()
        if machine != self.machine:
            self.machine = machine
            random.seed()
            np.random.seed()
            ssl.RAND_add(os.urandom(32), 32)
        if ENVIRON.exists():
            pairs = (pair.partition(b"=") for pair in ENVIRON.read_bytes().split(b"\0") if pair)
            given = {name: value for name, _, value in pairs}
            os.environb.update(given.items() - self.given.items())
            self.given = given

    def execute(self, code: str, variables: dict[str, str]) -> None:
        self.follow_clone()
        before = {name: os.environ.get(name) for name in variables}
        self.send(type="number_of_executions", execution_count=self.execution_count)
        try:
            self.busy = True
            os.environ.update(variables)
            self.run_cell(code, store_history=True)
            self.busy = False
        except (KeyboardInterrupt, Exception):
            self.busy = False
            self.showtraceback()
        for name, value in before.items():
            if value is not None:
                os.environ[name] = value
            elif name in os.environ:
                del os.environ[name]

    def interrupt(self, _: int, __: FrameType | None) -> None:
        if self.busy:
            raise KeyboardInterrupt


def flush() -> None:
    for stream in sys.__stdout__, sys.__stderr__:
        if stream and not stream.closed:
            stream.flush()


def prepare() -> Shell:
    """Returns a shell that has run what most first cells do, and has forgotten it."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell: Shell = Shell.instance(config=config, displayhook_class=Results, display_pub_class=Displays)
    shell.enable_matplotlib("inline")
    shell.run_cell(WARM_UP).raise_error()
    plt.close("all")
    shell.reset()
    # The collector would otherwise write to, and so copy, every page that the imports filled.
    gc.collect()
    gc.freeze()
    return shell


def run(shell: Shell, cwd: str, channel: socket.socket, stdout: int, stderr: int) -> None:
    os.setsid()
    for source, target in (stdout, 1), (stderr, 2):
        os.dup2(source, target)
        os.close(source)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    os.chdir(cwd)
    sys.path[0] = ""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, shell.interrupt)
    channel.set_inheritable(False)
    shell.channel, shell.machine, own = channel, b"", os.getpid()
    for line in channel.makefile("rb"):
        shell.execute(**json.loads(line))
        flush()
        if os.getpid() != own:  # a child that the cell forked
            return
        channel.sendall(END)


def spawn_kernels(requests: socket.socket) -> NoReturn:
    """Forks a kernel for each request: a directory, with a socket and two pipes. It answers with the pid."""
    shell = prepare()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        cwd, descriptors, _, _ = socket.recv_fds(requests, 4096, 3)
        if not descriptors:
            os._exit(0)
        if (pid := os.fork()) == 0:
            try:
                requests.close()
                run(shell, os.fsdecode(cwd), socket.socket(fileno=descriptors[0]), descriptors[1], descriptors[2])
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        requests.send(str(pid).encode())

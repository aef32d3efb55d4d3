"""Drives the template code-interpreter-v1 with e2b-code-interpreter."""

import base64

from e2b import TimeoutException
from e2b_code_interpreter import Execution, Sandbox  # type: ignore[import-untyped]

DRAW = "import random, numpy; f'{random.random()} {numpy.random.rand()}'"


def value(box: Sandbox, code: str) -> str:
    result = box.run_code(code, timeout=0)
    assert result.error is None, result.error
    return result.text or ""


def error_of(result: Execution) -> str:
    return result.error.name if result.error else ""


box = Sandbox.create(timeout=3600, envs={"GIVEN": "at the start"})
seeds = value(box, DRAW).split()
assert value(box, "import os, sys; x = 41; os.environ['GIVEN'], 'pandas' in sys.modules") == "('at the start', True)"

printed = box.run_code("print('out'); os.system('echo err $ONCE >&2'); x + 1", envs={"ONCE": "1"}, timeout=0)
assert (printed.logs.stdout, printed.logs.stderr, printed.text, printed.execution_count) == (["out\n"], ["err 1\n"], "42", 3), printed
assert value(box, "'ONCE' in os.environ") == "False"

failed = box.run_code("def f(): return 1 / 0\nf()", timeout=0).error
assert failed and failed.name == "ZeroDivisionError" and "in f" in failed.traceback, failed

plot, table = box.run_code("import pandas as pd, matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\npd.DataFrame({'a': [1, 2]})", timeout=0).results
assert base64.b64decode(plot.png or "").startswith(b"\x89PNG") and not plot.is_main_result
assert table.data == {"a": [1, 2]} and "<table" in (table.html or "")

try:
    box.run_code("import time; time.sleep(3000)", timeout=1)
    raise AssertionError("it did not time out")
except TimeoutException:
    assert value(box, "x") == "41"

context = box.create_code_context(cwd="/tmp")
assert error_of(box.run_code("x", context=context, timeout=0)) == "NameError"
assert box.run_code("import os; y = 1; os.getcwd()", context=context, timeout=0).text == "/tmp"
box.restart_code_context(context)
assert error_of(box.run_code("y", context=context, timeout=0)) == "NameError"
assert error_of(box.run_code("import os; os._exit(1)", context=context, timeout=0)) == "KernelDied"
seeds += (box.run_code(DRAW, context=context, timeout=0).text or "").split()
box.remove_code_context(context)
assert len(box.list_code_contexts()) == 1

(fork,) = box.fork(timeout=3600)
assert isinstance(fork, Sandbox) and value(fork, "x") == "41", fork
second = Sandbox.create(timeout=3600)
for clone in box, fork, second:
    seeds += value(clone, DRAW).split()
    clone.kill()
assert len(set(seeds)) == 10, seeds

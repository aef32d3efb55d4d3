"""Builds templates with E2B's Python SDK. IMAGE is in a registry that takes LOGIN, OPEN is a
server that the gateway allows, and CLOSED is one that it does not."""

import os
import tempfile
from pathlib import Path

from e2b import BuildException, Template, wait_for_file
from e2b.template.main import TemplateBase, TemplateClass

IMAGE, OPEN, CLOSED = os.environ["IMAGE"], os.environ["OPEN"], os.environ["CLOSED"]
USERNAME, PASSWORD = os.environ["LOGIN"].split(":")
scratch = tempfile.TemporaryDirectory()
context = Path(scratch.name)
(context / "app/lib").mkdir(parents=True)
(context / "app/lib/a $b.txt").write_text("deep\n")
(context / "app/link").symlink_to("/etc/passwd")
(context / "it's.sh").write_text("echo script\n")


def new() -> TemplateBase:
    return Template(file_context_path=context)


def build(template: TemplateClass, name: str, api_key: str | None = None) -> str:
    lines: list[str] = []
    try:
        Template.build(template, name, cpu_count=1, memory_mb=192, api_key=api_key, on_build_logs=lambda entry: lines.append(entry.message))
    except BuildException as error:
        lines.append(f"FAILED {error}")
    log = "\n".join(lines)
    print(log)
    assert os.environ["SBX_HOME"] not in log
    return log


def expect(log: str, *parts: str) -> None:
    for part in parts:
        assert part in log, part


app = (
    new()
    .from_image(IMAGE, USERNAME, PASSWORD)
    .set_envs({"PATH": "/opt/bin:$PATH", "TEXT": 'two "quoted"\nlines \\'})
    .set_workdir("/srv/app")
    .copy("app", ".", resolve_symlinks=False)
    .copy("it's.sh", "/opt/bin/script", user="root", mode=0o755)
    .copy("**/*.txt", "/srv/texts")
    .run_cmd(f"echo ran as $(id -un); wget -qO /fetched http://{OPEN}; ! wget -q http://{CLOSED}", user="root")
    .set_start_cmd("id -un >/tmp/new; mv /tmp/new /tmp/started; exec sleep 9999", wait_for_file("/tmp/started"))
)
expect(build(app, "app:v1"), "[6] RUN echo ran", "ran as root", "app:v1 is ready")
again = build(app, "app")
expect(again, "Skipping upload of 'app'", "root (cached)", "app:default is ready")
assert "ran as root" not in again

expect(build(new().from_template("app:v1").run_cmd("echo $PWD >child"), "child"), "child:default is ready")
expect(build(new().from_image(IMAGE, USERNAME, PASSWORD).run_cmd("echo last words; exit 7"), "bad"), "FAILED [1] RUN echo last", "7", "| last words")
expect(build(new().from_image(IMAGE, USERNAME, PASSWORD).set_start_cmd("exit 8", "false"), "bad"), "FAILED start: the command", "8")
expect(build(new().from_image(IMAGE), "bad"), "FAILED pulling", "UNAUTHORIZED")
expect(build(new().from_image(f"{CLOSED}/image"), "bad"), "FAILED pulling", "--allow")
expect(build(new().from_image(os.environ["LAYOUT"]), "bad"), "FAILED")
expect(build(new().from_template("app").set_user("a b"), "bad"), "FAILED", "step 1")

Template.assign_tags("app:v1", ["stable"])
Template.remove_tags("app", ["v1"])
assert [tag.tag for tag in Template.get_tags("app")] == ["default", "stable"]
assert Template.exists("app") and not Template.exists("bad")

other = os.environ["OTHER_KEY"]
assert not Template.exists("app", api_key=other)
expect(build(new().from_template("app").copy("app", ".", resolve_symlinks=False), "theirs", other), "Uploaded 'app'", "FAILED", "not found")

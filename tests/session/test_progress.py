"""On a terminal, a session shows a slow compilation in one line, and erases that at the end."""

import os
import pty
import select
import sys
import threading
import tty

import onnx
import pytest

import tilewright as tw
from tests.session.products import assert_multiplies_by, product, weights
from tilewright.base import progress
from tilewright.compiler import compilation
from tilewright.compiler.assembly import assemble
from tilewright.session import reading

ERASE = "\x1b[2K"
W = weights(0)


class Terminal:
    def __init__(self):
        self._screen, program = pty.openpty()
        tty.setraw(program)
        self.file, self._text = os.fdopen(program, "w"), b""

    def wait_for(self, text):
        while text.encode() not in self._text:
            assert select.select([self._screen], [], [], 60)[0], self._text
            self._text += os.read(self._screen, 1 << 16)

    def output(self):
        print("<end>", end="", file=self.file, flush=True)
        self.wait_for("<end>")
        return self._text.decode().removesuffix("<end>")

    def close(self):
        self.file.close()
        os.close(self._screen)


@pytest.fixture
def terminal(monkeypatch, tmp_path):
    """Every compilation counts as slow, and no kernel is in the cache."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    for name, value in {"TERM": "xterm", "COLUMNS": 80, "TILEWRIGHT_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    yield (own := Terminal())
    own.close()


def run(stderr, name="m.onnx", **attributes):
    onnx.save(product(W), name)
    vars(options := tw.SessionOptions()).update(attributes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        assert_multiplies_by(tw.InferenceSession(name, options), W)


def test_each_phase_is_shown_with_the_name_as_text_and_nothing_is_left(terminal, monkeypatch):
    def hold_after(module, name, text):
        def held(*args, **options):
            result = function(*args, **options)
            terminal.wait_for(text)
            return result

        function = getattr(module, name)
        monkeypatch.setattr(module, name, held)

    hold_after(reading, "imported", r"importing, for [bold]:cat:\x1b[5m\nxx")
    hold_after(compilation, "optimize_operators", "running passes")
    hold_after(assemble, "compile_kernels", "compiling kernels (1 of 1)")
    hold_after(assemble.Assembly, "artifact", "packing weights")
    threads = threading.active_count()
    run(terminal.file, f"[bold]:cat:\x1b[5m\n{'x' * 100}.onnx")
    before, *lines, after = terminal.output().split(ERASE)
    assert before == after == "" and threading.active_count() == threads
    assert all(len(x) <= 80 and x[:-1].isprintable() and x[-1] == "\r" for x in lines)


def test_a_failure_erases_the_line_too(terminal, monkeypatch):
    monkeypatch.setattr(reading, "imported", lambda *_: terminal.wait_for("importing") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(terminal.file)
    assert terminal.output().endswith(f"\r{ERASE}")


@pytest.mark.parametrize("case", ["quick", "warm", "quiet", "all quiet", "dumb", "file"])
def test_nothing_is_shown_otherwise(case, terminal, monkeypatch, tmp_path):
    if case == "warm":
        run(stderr=None)
    if case == "quick":
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    if case == "dumb":
        monkeypatch.setenv("TERM", "dumb")
    if case == "all quiet":
        monkeypatch.setattr("tilewright.session.options._default_severity", 2)  # to restore it
        tw.set_default_logger_severity(3)
    monkeypatch.setenv("FORCE_COLOR", "1")  # by which Rich takes any file for a terminal
    level = 3 if case == "quiet" else -1
    with (tmp_path / "log").open("w") as log:
        run(log if case == "file" else terminal.file, log_severity_level=level)
    assert terminal.output() == (tmp_path / "log").read_text() == ""

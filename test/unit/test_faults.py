"""Whatever goes wrong around a compile or a call gives a clear error, and harms nothing."""

import multiprocessing
import os
import pty
import random
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest

import fp8_iree
from fp8_iree import DeviceError, LoadError, progress

SAMPLE = Path(__file__).parents[2] / "samples" / "mlir" / "extend_fnuz.mlir"
CODES = np.full(32, 0x48, np.uint8)

#: Dies once the module is written, and before it has its name.
KILLED = """
import os, pathlib, signal, sys
from fp8_iree.cli import main
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def start_compile(folder, output, *program):
    command = [sys.executable, *(program or ("-m", "fp8_iree")), "compile", SAMPLE, "--target=cpu"]
    environment = os.environ | {"FP8_IREE_CACHE": str(folder / "cache")}
    return subprocess.Popen([*command, "-o", folder / output], env=environment)


def test_a_killed_compile_spoils_nothing_for_eight_that_then_race(tmp_path):
    (tmp_path / "a.vmfb").write_bytes(b"earlier")
    assert start_compile(tmp_path, "a.vmfb", "-c", KILLED).wait() == -signal.SIGKILL
    assert (tmp_path / "a.vmfb").read_bytes() == b"earlier"

    racers = [start_compile(tmp_path, "a.vmfb") for _ in range(8)]
    assert [each.wait() for each in racers] == [0] * 8
    assert fp8_iree.load(tmp_path / "a.vmfb")(CODES)[0] == 2


def test_damage_anywhere_in_a_module_is_refused_or_harmless(tmp_path):
    path, generator, refused = tmp_path / "a.vmfb", random.Random(0), 0
    fp8_iree.compile(SAMPLE, "cpu").save(path)
    whole = path.read_bytes()
    damage = [(at, generator.randbytes(8)) for at in range(0, len(whole), 97)]
    # In the ZIP file's directory, these name bzip2 and LZMA, and make offsets huge.
    directory = range(whole.index(b"PK\1\2"), len(whole))
    damage += [(at, bytes([byte])) for at in directory for byte in (12, 14, 255)]
    for at, wrong in damage:
        path.write_bytes(whole[:at] + wrong + whole[at + len(wrong) :])
        try:
            assert fp8_iree.load(path)(CODES)[0] == 2
        except LoadError:
            refused += 1
    assert refused > len(damage) // 2


def test_running_out_of_memory_leaves_the_program_usable():
    source = """
    func.func @main(%n: index) -> tensor<?x?xf32> {
      %one = arith.constant 1.0 : f32
      %ones = tensor.splat %one[%n, %n] : tensor<?x?xf32>
      return %ones : tensor<?x?xf32>
    }
    """
    program = fp8_iree.compile(source, "cpu")
    with pytest.raises(DeviceError, match=r"main failed on cpu: .*alloc"):
        program(1 << 25)
    with pytest.raises(DeviceError, match=f"allocating {1 << 52} bytes"):
        fp8_iree.empty((1 << 25, 1 << 25), np.float32, "cpu")
    np.testing.assert_array_equal(program(2), np.ones((2, 2)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_does_not_hang():
    used, unused = (fp8_iree.compile(SAMPLE, "cpu") for _ in "ab")
    used(CODES)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        for program in (used, unused):
            with pytest.raises(DeviceError, match="before this process was forked"):
                program(CODES)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and used(CODES)[0] == 2


def test_progress_shows_on_a_terminal_alone(monkeypatch, capsys):
    with progress.clock("compiling"):
        pass
    assert capsys.readouterr().err == ""

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with os.fdopen(terminal, "w") as stream, os.fdopen(screen, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stderr", stream)
        shown = b""
        with progress.clock("compiling", lambda: "tile"):
            while not re.search(rb"compiling: 00:\d\d, tile", shown):
                shown += reader.read(1024)
    assert b"\n" not in shown

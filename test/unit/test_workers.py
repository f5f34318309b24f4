"""The compiler runs in worker processes, which contain its crashes and never outlive their user."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fp8_iree
from fp8_iree import CompileError
from fp8_iree.check.reference import Reference
from fp8_iree.compiler import workers
from fp8_iree.compiler.plans import compile_plan
from fp8_iree.compiler.request import Request
from fp8_iree.measure.tuner import Tuner

SAMPLE = Path(__file__).parents[2] / "samples" / "mlir" / "extend_fnuz.mlir"
OVERFLOWS_THE_STACK = b"#map = affine_map<(i) -> (" + b"- " * 200_000 + b"i)>"

#: A job that starts a child, as the compiler starts `iree-compile`, and never releases the GIL.
ENDLESS = """
import os, subprocess
child = subprocess.Popen(["sleep", "600"])
with open({pipe!r}, "w") as pipe:
    print(os.getpid(), child.pid, file=pipe)
sum(range(10**18))
"""
WAITS_FOR_A_JOB = """
import signal, sys
from fp8_iree.compiler import workers
print("started", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    workers.run("builtins:exec", sys.argv[1], {})
except KeyboardInterrupt:
    print(workers.run("operator:add", 1, 2), flush=True)
    sys.stdin.read()
"""


def execute(code):
    return workers.run("builtins:exec", code, {})


def wait_until_gone(pid):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    for _ in range(3000):
        try:
            if ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return
        except (FileNotFoundError, ProcessLookupError):
            return
        time.sleep(0.01)
    os.kill(pid, signal.SIGKILL)
    pytest.fail(f"process {pid} was left behind")


@pytest.mark.parametrize(
    "enter",
    [
        lambda source: fp8_iree.compile(source, "cpu"),
        lambda source: fp8_iree.compile(source, "gfx942", device="sim"),
        lambda source: fp8_iree.lower(source, "cpu"),
        lambda source: fp8_iree.explain(source, "cpu"),
        lambda source: compile_plan(Request.of(source, "sm_90a", None, {})),
        lambda source: Tuner(Request.of(source, "sm_90a", None, {}), None, None).candidates(),
        Reference,
    ],
    ids=["compile", "simulator", "lower", "explain", "launch_plan", "tune", "check"],
)
def test_a_crash_is_an_error_for_every_way_in(enter):
    with pytest.raises(CompileError, match=r"crashed on this program \(Segmentation fault\)"):
        enter(OVERFLOWS_THE_STACK)


def test_an_abort_is_reported_with_its_message():
    with pytest.raises(CompileError, match=r"\(Aborted\): LLVM ERROR: no\n"):
        execute("import os; os.write(2, b'LLVM ERROR: no\\n'); os.abort()")


def test_a_worker_is_reused_and_replaced_when_it_dies():
    first = workers.run("os:getpid")
    assert workers.run("os:getpid") == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    assert workers.run("os:getpid") != first


@pytest.mark.parametrize(
    ("raised", "kind"), [("KeyError('oops')", KeyError), ("KeyError(lambda: 0)", RuntimeError)]
)
def test_a_bug_keeps_its_traceback(raised, kind):
    with pytest.raises(kind) as caught:
        execute(f"def faulty(): raise {raised}\nfaulty()")
    assert "line 1, in faulty" in caught.value.__notes__[0]


def test_warnings_and_output_are_passed_on(capsys):
    with pytest.warns(UserWarning, match="careful"):
        execute("import warnings; warnings.warn('careful'); print('debugging')")
    assert capsys.readouterr() == ("", "debugging\n")


def test_threads_compile_at_once(tmp_path):
    """Opening a named pipe waits for its other end, so neither job can finish alone."""
    os.mkfifo(pipe := tmp_path / "pipe")
    jobs = [
        f"import signal; signal.alarm(60); open({str(pipe)!r}, {mode!r}).close(); signal.alarm(0)"
        for mode in "rw"
    ]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(execute, jobs)) == [None, None]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_daemon_gets_its_own_worker():
    ours = workers.run("os:getpid")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        theirs = pool.apply(workers.run, ["os:getpid"])
        assert "no matmuls" in pool.apply(fp8_iree.explain, [SAMPLE, "cpu"])
    wait_until_gone(theirs)
    assert workers.run("os:getpid") == ours != theirs


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_ctrl_c_or_the_parent(ending, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    command = [sys.executable, "-c", WAITS_FOR_A_JOB, ENDLESS.format(pipe=str(pipe))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"  # or nothing would ever open the pipe
        worker, its_child = map(int, pipe.read_text().split())
        parent.send_signal(ending)
        wait_until_gone(worker)
        wait_until_gone(its_child)
        assert parent.stdout.readline() == (b"3\n" if ending == signal.SIGINT else b"")


def test_a_script_on_standard_input_never_loads_the_compiler(tmp_path):
    script = f"""
import pathlib, sys, fp8_iree
print(fp8_iree.compile(pathlib.Path({str(SAMPLE)!r}), "cpu").target, "iree.compiler" in sys.modules)
"""
    finished = subprocess.run(
        [sys.executable, "-X", "dev", "-"],
        input=script,
        capture_output=True,
        text=True,
        env=os.environ | {"FP8_IREE_CACHE": str(tmp_path)},
    )
    assert (finished.stdout, finished.stderr) == ("cpu False\n", "")


def test_a_worker_that_dies_with_a_large_job_unread_is_replaced():
    os.kill(workers.run("os:getpid"), signal.SIGKILL)
    assert workers.run("builtins:len", bytes(1 << 24)) == 1 << 24


def test_an_idle_worker_ends():
    pid = workers.run("os:getpid")
    execute("from compiler_plugin import worker; worker.IDLE_SECONDS = 0")
    wait_until_gone(pid)
    assert workers.run("os:getpid") != pid


def test_a_cache_hit_needs_no_worker(monkeypatch):
    fp8_iree.compile(SAMPLE, "cpu")
    monkeypatch.setattr(workers, "run", lambda *_: pytest.fail("a worker was asked"))
    assert fp8_iree.compile(SAMPLE, "cpu").target == "cpu"

"""Times a statement in a new process, so that nothing is warm but the compile cache."""

import os
import subprocess
import sys

#: Runs `argv[1]`, and then prints the seconds that `argv[2]` takes.
_TIME = """
import sys, time
exec(sys.argv[1])
start = time.perf_counter()
exec(sys.argv[2])
print(time.perf_counter() - start)
"""
#: Runs a command, and prints the most KiB that it or one of its children had resident.
_WITH_PEAK = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seconds_and_mib(setup: str, statement: str, folder: str) -> tuple[float, int]:
    """The statement's time, and the peak of the largest process.

    `folder` is both the working directory and the compile cache.
    """
    command = [sys.executable, "-c", _WITH_PEAK, sys.executable, "-c", _TIME, setup, statement]
    environment = os.environ | {"FP8_IREE_CACHE": folder}
    seconds, kib = subprocess.check_output(command, cwd=folder, env=environment).split()
    return float(seconds), int(kib) >> 10

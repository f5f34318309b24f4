"""Takes a program's kernels to machine code, and fails on what would make them slow."""

import re
import subprocess
from importlib.metadata import distribution

from compiler_plugin import driver
from compiler_plugin.options import Options

PTXAS = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")


def assemble(source, target, folder, **options):
    """The text of a program's kernels, once it is known that none spills or serialises wgmma."""
    driver.compile(source, "program", Options(target, **options), dump_to=folder)
    if target.driver == "hip":
        text = "".join(each.read_text() for each in folder.glob("*.rocmasm"))
        sizes = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", text)
        assert set(sizes) == {"0"}, "a kernel spills"
        return text
    (ptx,) = folder.glob("*.ptx")
    check_ptx(ptx, target)
    return ptx.read_text()


def check_ptx(path, target):
    command = [PTXAS, "-v", f"-arch={target.name}", path, "-o", path.with_suffix(".cubin")]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    # These notes say that wgmmas are serialised, or that ptxas had to add a wait or a fence.
    assert not re.search(r"\(C75\d\d\)", log), log

"""The sample that splits a layer over ranks, with two of them on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "samples" / "torch" / "tensor_parallel.py"


def test_two_ranks_agree_with_the_whole_layer(tmp_path):
    pytest.importorskip("iree.compiler", reason="the ranks compile for this CPU")
    command = [sys.executable, SAMPLE, "--rendezvous", (tmp_path / "ranks").as_uri()]
    shared = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen(
            command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        output, _ = (each.communicate(timeout=200)[0].decode() for each in ranks)
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0]
    assert "column_parallel on 2 ranks" in output and "row_parallel on 2 ranks" in output

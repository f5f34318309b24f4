"""The cost model's choices, and how tuning and pinning override them."""

import csv
import json
from dataclasses import replace
from itertools import pairwise

import pytest

import fp8_iree
from compiler_plugin.options import Options
from compiler_plugin.planning import repacking, selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import MN, Dim, TensorSpec
from compiler_plugin.targets import find_target
from fp8_iree import cli
from fp8_iree.compiler import tuning_store
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime import hardware
from fp8_iree_bench.cases import Case

H100 = find_target("sm_90a")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE", str(tmp_path / "cache"))


def problem(m, n, k):
    lhs, rhs = (TensorSpec("f8E4M3FN", (Dim(axis), Dim("k"))) for axis in "mn")
    return Problem(m, n, k, lhs, rhs, None, None, (), (TensorSpec("bf16", MN),), True, 1)


def test_a_dynamic_m_has_exactly_one_kernel_for_each_size():
    *ranged, rest = selection.select(problem(None, 4096, 4096), Options(H100))
    ranges = sorted(each for variant in ranged for each in variant.rows)
    assert len(ranged) > 1 and not rest.rows
    assert all(last < first for (_, last), (first, _) in pairwise(ranges))


def test_a_dynamic_n_and_k_end_in_a_kernel_that_takes_any():
    dynamic = problem(4096, None, None)
    *_, last = variants = selection.select(dynamic, Options(H100))
    planner = selection.planner_for(dynamic, H100)
    assert selection.run_time_requirements(planner, variants[0].config)
    assert not selection.run_time_requirements(planner, last.config)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_what_merges_for_any_m_has_a_kernel_for_one_row(target):
    plain, options = problem(1, 512, 512), Options(find_target(target), batch_invariant=True)
    merged = replace(plain, maxima=((Dim("m"), Dim("n", 128)),))
    assert selection.merging_pays([plain], merged, options)
    assert selection.select(merged, options)


def test_batch_invariance_rules_out_splitting_k():
    long_and_narrow = problem(8, 512, 32768)
    (free,) = selection.select(long_and_narrow, Options(H100))
    (invariant,) = selection.select(long_and_narrow, Options(H100, batch_invariant=True))
    assert free.config.split_k > 1
    assert (invariant.config.split_k, invariant.config.scheduler) == (1, "static")


def test_batch_invariance_repacks_alike_at_every_m():
    """Repacked, these weights are unpacked, and their sums are then promoted half as often."""

    def way(m, batch_invariant):
        narrow = replace(
            problem(m, 4096, 4096),
            lhs=TensorSpec("f16", (Dim("m"), Dim("k"))),
            rhs=TensorSpec("si8", (Dim("k"), Dim("n"))),
            rhs_scale=TensorSpec("f16", (Dim("n"), Dim("k", 128))),
        )
        return repacking.choose(narrow, (), Options(H100, batch_invariant=batch_invariant))

    assert way(8, False) != way(4096, False)
    assert way(8, True) == way(4096, True)


@pytest.mark.parametrize("processors", [78, 114, 132])
def test_tiles_fill_the_last_wave_of_any_card(processors):
    target = replace(H100, processors=processors)
    (only,) = selection.select(problem(1024, 5000, 4096), Options(target, batch_invariant=True))
    tiles = -(-1024 // only.config.tile_m) * -(-5000 // only.config.tile_n)
    assert tiles / (-(-tiles // processors) * processors) > 0.9


def test_tune_lists_kernels_and_a_stored_winner_is_used(tmp_path):
    table = tmp_path / "kernels.csv"
    listing = ["tune", "64x512x512", "--target", "h100", "--list", "--limit", "5", "-o", str(table)]
    assert cli.main(listing) == 0
    rows = list(csv.DictReader(table.read_text().splitlines()))
    source = layer_source(Case((64, 512, 512), "row").layer)
    assert len(rows) == 5 and f"{rows[0]['config']}\n" in fp8_iree.explain(source, "h100") + "\n"

    winner = KernelConfig.parse(rows[-1]["config"])
    path = tuning_store.save(H100, rows[-1]["problem"], winner, 3.0)
    assert f"{winner}\n" in fp8_iree.explain(source, "h100", processors=132) + "\n"

    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.warns(RuntimeWarning, match="format version 99"):
        assert f"{winner}\n" not in fp8_iree.explain(source, "h100", processors=132) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "sped"], "unknown section 'sped'"),
        (["bench", "--prepare"], "--prepare needs --target"),
        (["bench", "-o", "rows.txt"], "must end in .csv or .json"),
        (["tune", "8x8x32", "--list", "--target", "cpu"], "only a GPU target"),
    ],
)
def test_bad_requests_get_one_message(arguments, message, capsys):
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(bool(hardware.local_gpus()), reason="this machine has a GPU")
def test_timing_without_a_gpu_says_so(capsys):
    assert cli.main(["bench"]) == 1
    assert "PyTorch" in capsys.readouterr().err

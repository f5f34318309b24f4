"""Times a layer's kernels at several M, for `fit_hopper_cost.py`. It needs an H100 or H200.

    python benchmarks/time_hopper_kernels.py 4096x11008 block >> benchmarks/hopper_timings.csv

Each kernel has a dynamic M, so one compile serves them all. `--prepare` only compiles.
"""

import csv
import sys

from compiler_plugin.planning import selection
from fit_hopper_cost import TARGET, planner
from fp8_iree.measure import timing
from fp8_iree.measure.compiling import compile_all
from fp8_iree_bench.cases import Case
from fp8_iree_bench.operands import Operands

ROWS = (112, 160, 192, 240, 304, 384, 464, 560, 720, 944, 1200, 1680)
#: A kernel is timed at each M at which it is predicted to take at most this multiple of the best.
REACH = 1.45


def contenders(n, k, form):
    """For each M, the kernels to time. The best predicted one of each kind is always among them."""
    scoring, times, chosen = planner(form, (None, n, k)), {}, set()
    legal = [c for c in selection.legal_configs(scoring) if c.scheduler == "static"]
    for m in ROWS:
        times[m] = {config: selection.predicted_time(scoring, config, m) for config in legal}
        kinds = {}
        for c in sorted(legal, key=times[m].get):
            kinds.setdefault((c.swap, c.tile_m, c.split_k, c.cluster_m * c.cluster_n), c)
        chosen |= {*list(kinds.values())[:9], *sorted(legal, key=times[m].get)[:3]}
    return {
        m: [config for config in chosen if own[config] <= REACH * min(own.values())]
        for m, own in times.items()
    }


def main(layer, form, *flags):
    n, k = map(int, layer.split("x"))
    by_rows = contenders(n, k, form)
    configs = {config for own in by_rows.values() for config in own}
    cases = {c: Case((1, n, k), form, dynamic_m=True, config=str(c)) for c in configs}
    compile_all(lambda case: case.compile(TARGET.name), list(cases.values()))
    if "--prepare" in flags:
        return
    programs = {config: case.compile(TARGET.name) for config, case in cases.items()}
    card = timing.torch_on_gpu().cuda.get_device_name().split()[1]
    for m, own in by_rows.items():
        operands = Operands(Case((m, n, k), form))
        calls = [operands.checked_call(programs[config]) for config in own]
        for config, time in zip(own, timing.kernel_microseconds(calls, 3), strict=True):
            csv.writer(sys.stdout).writerow([f"{m}x{n}x{k}", form, config, f"{time:.2f}", card])


if __name__ == "__main__":
    main(*sys.argv[1:])

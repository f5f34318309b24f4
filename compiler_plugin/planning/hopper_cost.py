"""Predicts a Hopper kernel's time."""

from compiler_plugin.planning.hopper_plan import HopperPlan


def microseconds(plan: HopperPlan, m: int, n: int, k: int) -> float:
    config = plan.config
    tiles = -(-m // config.tile_m) * -(-n // config.tile_n) * config.split_k
    steps = -(-k // (config.tile_k * config.split_k))
    step = max(config.tile_m * config.tile_n / 32, plan.stage_bytes / 48)
    store = config.tile_m * config.tile_n / (32 if config.writer == "tma" else 8)
    return (
        2000 * config.cluster + -(-tiles // plan.target.processors) * (steps * step + store)
    ) / 1700

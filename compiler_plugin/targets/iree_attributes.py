"""Targets and kernel interfaces as IREE's attributes, which have no builders in the bindings."""

from functools import cache

from iree.compiler import ir

from compiler_plugin.backend import iree_compile
from compiler_plugin.ir import ops
from compiler_plugin.targets import Cpu, Gpu, Target

# IREE has no description of the chips after sm_89, so every NVIDIA target gets this one. It
# guides only the dispatches that are left to IREE.
_CUDA_TARGET = """#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
  iree_codegen.target_info = #iree_gpu.target<
    arch = "{gpu.name}", features = "{gpu.features}", wgp = <
    compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
    subgroup = shuffle|arithmetic, dot = dp4xi8toi32,
    mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>],
    subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 1024],
    max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = {gpu.shared_bytes},
    max_workgroup_counts = [2147483647, 65535, 65535]>>}}>"""


def executable_target(target: Target) -> ir.Attribute:
    if isinstance(target, Cpu):
        return ir.Attribute.parse(
            _ask_iree("llvm-cpu", f"--iree-llvmcpu-target-cpu={target.model}")
        )
    if target.driver == "hip":
        return ir.Attribute.parse(_ask_iree("rocm", f"--iree-rocm-target={target.name}"))
    return ir.Attribute.parse(_CUDA_TARGET.format(gpu=target))


@cache
def _ask_iree(backend: str, flag: str) -> str:
    """The executable target attribute that `iree-compile` derives from a flag, as text."""
    flags = (f"--iree-hal-target-backends={backend}", flag, "--compile-to=preprocessing")
    text = iree_compile(b"module {}", *flags, "--mlir-print-local-scope").decode()
    return text[text.index("#hal.executable.target<") : text.index("]> : !hal.device")]


def device_targets(target: Target) -> ir.Attribute:
    device = "local" if isinstance(target, Cpu) else target.driver
    text = f'#hal.device.target<"{device}", [{executable_target(target)}]> : !hal.device'
    return ops.attribute([ir.Attribute.parse(text)])


def pipeline_layout(constants: int, inputs: int, outputs: int) -> ir.Attribute:
    bindings = ["storage_buffer, ReadOnly"] * inputs + ["storage_buffer"] * outputs
    listed = ", ".join(f"#hal.pipeline.binding<{binding}>" for binding in bindings)
    return ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {constants}, bindings = [{listed}]>"
    )


def translation_info(threads: int, target: Gpu) -> ir.Attribute:
    """The attribute that tells IREE that a kernel is already tiled and distributed."""
    return ir.Attribute.parse(
        "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
        f"workgroup_size = [{threads}, 1, 1] subgroup_size = {target.wave_size}>"
    )

"""The numbers of the running thread and its workgroup. Workgroups and grids are 1-D."""

from iree.compiler.dialects import gpu

from compiler_plugin.ir.values import Val


def thread_id() -> Val:
    return Val(gpu.thread_id(gpu.Dimension.x)).to("i32")


def workgroup_id() -> Val:
    return Val(gpu.block_id(gpu.Dimension.x)).to("i32")

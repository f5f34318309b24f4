"""Compiles a program to a launch plan, which runs on a stream of the caller's."""

import json

from fp8_iree.compiler import cache
from fp8_iree.compiler.request import Request
from fp8_iree.runtime.streams.plan import Plan


def compile_plan(request: Request) -> Plan:
    """Compile a request to its launch plan. A plan that is in the cache needs no compiler."""

    def build() -> bytes:
        return json.dumps(request.run("compiler_plugin.launch_plan:build")).encode()

    return Plan(cache.fetch(("launch plan", request.name, request.options), request.source, build))

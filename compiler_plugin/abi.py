"""What the compiler and the runtime agree on about a stored module. See docs/formats.md."""

#: The key in a function's reflection table, and the version of the record stored under it.
REFLECTION_KEY = "fp8_iree"
FORMAT_VERSION = 1

#: `f$into(arguments..., a buffer for each result)` is `f` without allocating its results.
INTO_SUFFIX = "$into"

#: Of what `launch_plan` builds.
LAUNCH_PLAN_VERSION = 1

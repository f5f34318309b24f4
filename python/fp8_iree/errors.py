"""The package's errors and warnings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from compiler_plugin import errors

NO_COMPILER = "this program is not in the compile cache, and iree-base-compiler is not installed"


class Error(Exception):
    """The base of every error. `location` is `file:line:column` in the MLIR, where there is one."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(f"{location}: {message}" if location else message)
        self.location = location


class CompileError(Error):
    """The program, the target or an option cannot be compiled."""


class LoadError(Error):
    """A stored file is missing, damaged, or not one of this package's."""


class ArgumentError(Error):
    """A call's arguments do not fit the function."""


class DeviceError(Error):
    """The device is absent, is not the one that the program is for, or failed."""


class SlowPathWarning(UserWarning):
    """The result will be right, but a matmul runs slower than it could."""


class UnverifiedTargetWarning(UserWarning):
    """A card is about to run kernels that have only been simulated for its chip."""


@contextmanager
def well_formed(source: object) -> Iterator[None]:
    """Blame a stored file or record, which `source` names, for an error in following its fields."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        re.error,
    ) as error:
        raise LoadError(f"{source} has a missing or malformed field: {error}") from None


@contextmanager
def from_compiler() -> Iterator[None]:
    """Convert the errors of `compiler_plugin`, which cannot import this package's, to ours."""
    try:
        yield
    except errors.CompileError as error:
        message = str(error).removeprefix(f"{error.location}: ")
        raise CompileError(message, error.location) from None
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("iree.compiler"):
            raise
        raise CompileError(NO_COMPILER) from None

"""Finds the passes that other packages add. Nothing here imports them, or the compiler."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compiler_plugin.errors import CompileError

ENTRY_POINTS = "fp8_iree.passes"

#: The digest of each package whose passes this process has imported.
_imported: dict[str, str] = {}


@dataclass(frozen=True)
class Extension:
    """A pass from outside this package, as it is named in the options and in the cache's key."""

    #: The pass's class, as `module:Class`.
    reference: str
    #: A hash of the source of the top-level package or module that holds the class.
    digest: str

    @staticmethod
    def of(given: str | type) -> "Extension":
        """The extension for a pass's class, or for its `module:Class`."""
        if isinstance(given, type):
            given = f"{given.__module__}:{given.__qualname__}"
        reference = str(given)
        module, _, name = reference.partition(":")
        package = module.partition(".")[0]
        if not package or not name:
            raise CompileError(f"a pass is a class, or its name as module:Class, not {given!r}")
        if package == "__main__" or "<locals>" in name:
            raise CompileError(
                f"the compiler runs in another process, which cannot import the pass {reference}; "
                "define it at the top level of a module"
            )
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise CompileError(f"cannot find the module of the pass {reference}")
        folders = spec.submodule_search_locations
        paths = [path for folder in folders or () for path in sorted(Path(folder).rglob("*.py"))]
        digest = hashlib.sha256()
        for path in paths if folders else [Path(spec.origin or "")]:
            digest.update(path.read_bytes())
        return Extension(reference, digest.hexdigest())

    def forget_older_import(self) -> None:
        """Have the package imported again if it has changed, or old code would fill the cache."""
        package = self.reference.partition(":")[0].partition(".")[0]
        if _imported.get(package, self.digest) != self.digest:
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
            importlib.invalidate_caches()
        _imported[package] = self.digest


def with_installed(given: Iterable[str | type] = ()) -> tuple[Extension, ...]:
    """The passes that installed packages declare as entry points, and then those given."""
    return tuple(dict.fromkeys(map(Extension.of, (*_installed(), *given))))


@cache
def _installed() -> list[str]:
    from importlib.metadata import entry_points  # which takes longer than a cached hook may

    return sorted(f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINTS))

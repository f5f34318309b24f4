"""The one exception that the compiler raises for bad input."""


class CompileError(Exception):
    """The program or the options cannot be compiled. `location` is `file:line:column`."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(f"{location}: {message}" if location else message)
        self.location = location

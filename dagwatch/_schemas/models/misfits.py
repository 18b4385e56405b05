"""The error that conversions raise among themselves, which collects the path to its field."""

from typing import Self

_MAX_STEPS_SHOWN = 8
_MAX_NAME_SHOWN = 80


class MisfitError(Exception):
    """A value, a type hint or a definition does not fit.

    `reason` continues a sentence about the field, such as "is missing". It never quotes a value,
    which may have been encrypted. For the same reason a path has no map keys.
    """

    def __init__(self, reason: str, kind: type[Exception] = ValueError) -> None:
        self.reason, self.kind = reason, kind
        self._steps: list[str] = []  # the innermost first

    def under(self, field: str) -> Self:
        self._steps.append(field)
        return self

    @property
    def is_of_a_field(self) -> bool:
        return bool(self._steps)

    def describe(self, whole: str) -> str:
        """The sentence, which is about `whole` if no field is known."""
        steps = self._steps[::-1]
        if len(steps) > _MAX_STEPS_SHOWN:
            steps[_MAX_STEPS_SHOWN // 2 : -_MAX_STEPS_SHOWN // 2] = ["(...)"]
        path = ".".join(step[:_MAX_NAME_SHOWN] for step in steps)
        return f"the field {path!r} {self.reason}" if steps else f"{whole} {self.reason}"


class OverLimitError(MisfitError):
    """A value is past one of the limits, so not even a model's own validator may be given it."""


def as_misfit(error: Exception) -> MisfitError:
    """Stand in for any error of a conversion or of a model's own code, whose text is not safe."""
    if isinstance(error, MisfitError):
        return error
    if isinstance(error, RecursionError):
        return MisfitError("is nested too deeply, or contains itself")
    if isinstance(error, UnicodeError):
        return MisfitError("is not valid Unicode text")
    if isinstance(error, ArithmeticError):
        return MisfitError("is out of range")
    if isinstance(error, AttributeError):
        return MisfitError("is not set")
    return MisfitError(f"was refused with {type(error).__name__}")


def wrong_type(value: object, expected: str) -> MisfitError:
    found = "None" if value is None else type(value).__name__
    return MisfitError(f"must be {expected}, not {found}", TypeError)


def quoted(name: object) -> str:
    """A name from a definition, which anyone may have written, made fit for an error's text."""
    return repr(name[:_MAX_NAME_SHOWN]) if isinstance(name, str) else f"({type(name).__name__})"

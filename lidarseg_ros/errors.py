"""The exception type for user errors, and context managers that raise it."""

from collections.abc import Iterator
from contextlib import contextmanager


class LidarsegError(ValueError):
    """Input or a setting that cannot be used. The message is one line and names the cause."""


@contextmanager
def wrap_errors(source: object, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise `OSError`, `ValueError` and `error_types` as one line that starts with `source`."""
    caught_types: tuple[type[Exception], ...] = (OSError, ValueError, *error_types)
    try:
        yield
    except LidarsegError:
        raise
    except caught_types as error:
        raise LidarsegError(f"{source}: {_format_cause(error)}") from error


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Re-raise a failed import as a message that names the `extra` that `feature` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LidarsegError(
            f"{feature} needs {error.name}: in the checkout, run pip install '.[{extra}]'"
        ) from error


def _format_cause(error: Exception) -> str:
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ").replace(
                "Value error, ", ""
            )
            for item in error.errors()
        )
    return " ".join(str(getattr(error, "strerror", None) or error).split()) or repr(error)

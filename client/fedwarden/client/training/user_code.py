"""Failures in a user's code, turned into messages that point at it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwarden.common.errors import SetupError

USERS_FAILURES = Exception, SystemExit  # `sys.exit(0)` in a loop must not pass for a finished run.
_NOT_THE_USERS = ("site-packages", "<frozen", "/importlib/", str(Path(__file__).parents[1]))


def describe_failure(error: BaseException) -> str:
    """An exception from a user's code, and the last line of theirs that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in _NOT_THE_USERS)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


@contextmanager
def users_code(action: str) -> Iterator[None]:
    """Turn a failure in a user's code into an error that says what was being done."""
    try:
        yield
    except SetupError:
        raise
    except USERS_FAILURES as error:
        raise SetupError(f"{action} failed: {describe_failure(error)}") from error

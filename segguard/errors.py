"""The exceptions of segguard and their exit codes."""

import functools
import signal
import traceback
from collections.abc import Callable, Iterable
from difflib import get_close_matches

from segguard.utils.logging import escape_ci_commands, redact, register_credentials


class SegguardError(Exception):
    """An error whose message is complete enough to show without a traceback."""

    exit_code = 3

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))

    def __str__(self) -> str:
        return escape_ci_commands(super().__str__())  # a caller's traceback goes to a CI log too


class InputError(SegguardError):
    """Invalid usage, policy, model or data. The message names the file, the value and the fix."""

    exit_code = 2


class MissingModelSettingError(InputError):
    """The model needs a key of the policy's `model` section."""


class ZeroBudgetError(InputError):
    """A budget rounds down to no pixel in every image."""


class MissingThresholdError(InputError):
    """The policy has neither an absolute threshold nor a baseline, so the check has metrics but cannot pass."""


class RunError(SegguardError):
    """The run could not finish, or its metrics cannot be trusted."""


class TimeLimitError(RunError):
    """`--max-minutes` was reached before the run finished."""


class GateFailed(AssertionError):
    """A threshold is breached. The callback and the pytest fixture raise it."""


class Cancelled(SystemExit):
    """A signal ended the run. Left uncaught, it exits with 128 + the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"The run was cancelled by signal {self.signal_number}."


def normalize_exception(error: BaseException) -> SegguardError | Cancelled:
    """Convert any `error`, including a model's `sys.exit`, to one whose exit code is neither 0 nor 1."""
    if isinstance(error, SegguardError | Cancelled):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Cancelled(signal.SIGINT)
    message = f"The run could not finish: {type(error).__name__}: {error}"
    if isinstance(error, ImportError) and error.name == "cv2":
        message += ". OpenCV does not import here; `python -m segguard.install` switches to its headless build."
    failure = RunError(message)
    failure.__cause__ = error
    return failure


def redact_exceptions[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function so that no exception that it raises, nor a chained one, contains a credential."""

    @functools.wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        register_credentials(*arguments, *keywords.values())
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            if not _contains_credentials(error, set()):
                raise
            failure = normalize_exception(error)
        failure.__cause__ = failure.__context__ = None
        raise failure  # outside the handler, which would chain the original again

    return call_function


def _contains_credentials(error: BaseException | None, visited_ids: set[int]) -> bool:
    if error is None or id(error) in visited_ids:
        return False
    visited_ids.add(id(error))
    text = "".join([*traceback.format_exception_only(error), repr(error)])
    chained = (error.__cause__, error.__context__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()))
    return redact(text) != text or any(_contains_credentials(other, visited_ids) for other in chained)


def format_suggestion(invalid_name: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the one of `choices` closest to `invalid_name`, or else lists them."""
    names = list(choices)
    if matches := get_close_matches(invalid_name.lower(), names, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Use one of: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."

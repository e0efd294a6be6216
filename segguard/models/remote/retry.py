"""Concurrent calls to a remote model, with retries after transient errors."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

import tenacity

from segguard.errors import RunError

_INITIAL_BACKOFF_SECONDS = 0.25  # doubles with each attempt
_MAX_BACKOFF_SECONDS = 8.0
_SUBMIT_INTERVAL_SECONDS = 0.001  # a burst of connections overflows a small listen queue, which delays them by 1 s


class TransientError(Exception):
    """A call failed and may succeed on a retry. `retry_after` is the delay in seconds that the server requested."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
        self.timestamp = time.monotonic()


def call_all[Request, Response](
    call: Callable[[Request], Response],
    requests: Sequence[Request],
    *,
    concurrency: int,
    retry_timeout: float,
    source: str,
) -> list[Response]:
    """Return the responses in order. A call that raises `TransientError` is retried for `retry_timeout` seconds."""
    retrying_call = _RetryingCall(call, retry_timeout, source)
    if concurrency == 1 or len(requests) < 2:
        return [retrying_call(request) for request in requests]  # in the caller's thread
    pool = ThreadPoolExecutor(concurrency)
    try:
        futures = []
        for request in requests:
            futures.append(pool.submit(retrying_call, request))
            time.sleep(_SUBMIT_INTERVAL_SECONDS)
        for future in as_completed(futures):
            future.result()  # the first error cancels the other calls
        return [future.result() for future in futures]
    finally:
        retrying_call.cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)


class _RetryingCall[Request, Response]:
    """Serializes retries, so that an overloaded server does not receive all failed calls again at once."""

    def __init__(self, call: Callable[[Request], Response], retry_timeout: float, source: str) -> None:
        self._call = call
        self._retry_timeout = retry_timeout
        self._source = source
        self._retry_lock = threading.Lock()
        self._backoff = tenacity.wait_exponential(_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        self.cancelled = threading.Event()

    def __call__(self, request: Request) -> Response:
        try:
            return self._call(request)
        except TransientError as error:
            with self._retry_lock:
                return self._retry_request(request, error)

    def _retry_request(self, request: Request, first_error: TransientError) -> Response:
        """The timeout starts here, so that it excludes the wait for the lock."""
        pending_errors = [first_error]

        def attempt_request() -> Response:
            if pending_errors:  # the first attempt has already been made
                raise pending_errors.pop()
            return self._call(request)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_delay(self._retry_timeout),
            wait=self._compute_delay,
            sleep=self._sleep_unless_cancelled,
            reraise=True,
        )
        try:
            return retrying(attempt_request)
        except TransientError as error:
            raise RunError(
                f"{self._source}: {error} (retried for model.client.patience={self._retry_timeout:g} s). "
                "Continue with --resume."
            ) from None

    def _compute_delay(self, state: tenacity.RetryCallState) -> float:
        """Return the rest of the backoff or of `Retry-After`, whichever is longer, up to the timeout."""
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, TransientError)
        retry_time = error.timestamp + max(self._backoff(state), error.retry_after)
        return min(retry_time, state.start_time + self._retry_timeout) - time.monotonic()

    def _sleep_unless_cancelled(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise CancelledError

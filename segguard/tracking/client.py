"""An MLflow client with short timeouts, no log output and no credentials in its errors."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from segguard.errors import SegguardError
from segguard.utils.files import hash_values
from segguard.utils.logging import redact, register_credentials
from segguard.utils.overrides import temporary_attribute, temporary_environment

_LOCAL_DATABASE = "mlflow.db"
_LOCAL_FILE_STORE = "mlruns"
_SQLITE_PREFIX = "sqlite:///"
_MAX_DATABASE_ATTEMPTS = 3
_MAX_QUOTED_CHARACTERS = 300  # of MLflow's own message, which can contain a whole error page

_DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    # MLflow's own defaults wait four minutes for an unreachable server, and for any Retry-After.
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
_CONNECT_ENVIRONMENT = _DEFAULT_ENVIRONMENT | {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "4",
}


@contextmanager
def open_client(operation: str, error_type: type[SegguardError]) -> Iterator[Any]:
    """Yield a connected client. Any exception from MLflow in the block is raised as `error_type`."""
    with _suppress_logging():
        with _set_environment_defaults(_DEFAULT_ENVIRONMENT):
            uri = _resolve_tracking_uri()
        register_credentials(uri)
        try:
            with _set_environment_defaults(_CONNECT_ENVIRONMENT), _lock_sqlite_store(uri):
                client = _connect_client(uri)
            with _set_environment_defaults(_DEFAULT_ENVIRONMENT):
                yield client
        except SegguardError:
            raise
        except Exception as error:
            cause = redact(str(error))[:_MAX_QUOTED_CHARACTERS]
            raise error_type(f"MLflow at {uri} failed while {operation}: {cause}") from None


def _set_environment_defaults(defaults: dict[str, str]) -> AbstractContextManager[None]:
    return temporary_environment(**{name: value for name, value in defaults.items() if name not in os.environ})


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """MLflow's logs and warnings may contain the URI with its password."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _resolve_tracking_uri() -> str:
    """Return the configured URI, else that of the store which `mlflow ui` opens in the working directory."""
    import mlflow

    if mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    if any(Path(_LOCAL_FILE_STORE).glob("[0-9]*/meta.yaml")):
        return Path(_LOCAL_FILE_STORE).resolve().as_uri()
    return f"{_SQLITE_PREFIX}{Path(_LOCAL_DATABASE).resolve()}"


def _lock_sqlite_store(uri: str) -> AbstractContextManager[Any]:
    """MLflow creates the schema on the first connection, and two processes that do so at once corrupt it."""
    if not uri.startswith(_SQLITE_PREFIX):
        return nullcontext()
    database = Path(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]).resolve()
    return FileLock(database.with_name(f".{database.name}.segguard-lock"))


def _connect_client(uri: str) -> Any:
    import mlflow
    from mlflow.store.db import utils as database

    with temporary_attribute(database, "MAX_RETRY_COUNT", _MAX_DATABASE_ATTEMPTS):
        client = mlflow.MlflowClient(uri)
        client.search_experiments(max_results=1)
    return client


def sanitize_key(name: str) -> str:
    """Return `name` if it is valid in an MLflow key, else a valid form with a hash that keeps it unique."""
    if re.fullmatch(r"\w([\w -]{0,58}\w)?", name, re.ASCII):
        return name
    return re.sub(r"\W+", "_", name, flags=re.ASCII)[:50] + "." + hash_values(name)[:8]

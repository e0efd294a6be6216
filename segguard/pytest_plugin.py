"""The `segguard_check` fixture. Importing this module does not import torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest


@pytest.fixture(scope="session")
def segguard_check(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Any]:
    """`segguard.check`, which fails the test on a breach unless `fail=False`. A fixture of any scope can use it.

    By default, each call writes to a new temporary directory and skips MLflow.
    """

    def check_model(model: Any, policy: Any, *, fail: bool = True, **options: Any) -> Any:
        __tracebackhide__ = True
        from segguard.commands.check import check
        from segguard.errors import GateFailed
        from segguard.reporting.formatting import require_pass
        from segguard.results.output_directory import HTML_FILE

        options = {"output": tmp_path_factory.mktemp("segguard"), "mlflow": False, **options}
        report_line = f"Report: {Path(options['output'], HTML_FILE).resolve()}"
        try:
            report = check(model, policy, **options)
            return require_pass(report) if fail else report
        except GateFailed as error:
            raise GateFailed(f"{error}\n{report_line}") from None

    return check_model

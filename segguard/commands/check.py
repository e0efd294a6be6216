"""`segguard check`: lock the output directory, evaluate the model, and leave an accurate report whatever happens.

Nothing here imports torch until the policy has been validated.
"""

import inspect
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segguard.commands import references
from segguard.config.options import OPTION_SPECS, Options
from segguard.engine.cluster import detect_cluster
from segguard.errors import Cancelled, RunError, SegguardError, normalize_exception, redact_exceptions
from segguard.policy import Policy, PolicySource, dump_policy
from segguard.reporting import console
from segguard.reporting.writer import write_report_files
from segguard.results.output_directory import (
    delete_retained_runs,
    invalidate_report,
    lock_output_directory,
    retain_previous_run,
    rotate_report,
    write_report,
)
from segguard.results.report import Report, RunInfo
from segguard.results.store import ReportImageReader, ResultStore
from segguard.results.transfer import TransferSource
from segguard.tracking.download import is_model_uri
from segguard.tracking.upload import open_run, upload_report
from segguard.utils.process import handle_signals

if TYPE_CHECKING:
    from segguard.commands.inputs import Inputs
    from segguard.evaluation import Failure
    from segguard.models.loading import ModelSource


def _document_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace `**options` in the signature and in the docstring with the declared options, for `help()`."""
    specs = OPTION_SPECS.values()
    descriptions = "\n    ".join(f"{spec.name}: {spec.description}" for spec in specs)
    function.__doc__ = (inspect.getdoc(function) or "").replace("**options", descriptions)
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("model", "policy")]
    parameters += [inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=spec.default) for spec in specs]
    vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=Report)
    return function


@_document_options
def check(model: ModelSource, policy: PolicySource, **options: Any) -> Report:
    """Attack `model` as `policy` specifies, and return a report whose verdict is "pass" or "fail".

    Args:
        model: A path, a URL, an MLflow or Hugging Face name, an `nn.Module`, or a function from an image array
            to labels.
        policy: A YAML file, a packaged policy's name, or a dict of the same shape.
        **options

    Raises:
        InputError: The policy, model or data is invalid, or a rule cannot be tested (exit 2).
        RunError: The run could not finish or cannot be trusted (exit 3).

    Example:
        >>> report = segguard.check("ckpt.pth", "policy.yaml", fail_fast=True)  # doctest: +SKIP
        >>> report.verdict, [rule.rule for _, rule in report.breaches]  # doctest: +SKIP
        ('fail', ['classes.person.min_robust_iou'])
    """
    return run_library_check(model, policy, Options.from_keywords(options))


def run_library_check(model: ModelSource, policy: PolicySource, options: Options) -> Report:
    """Call `run_check`, and raise SIGINT as the `KeyboardInterrupt` that Python callers expect."""
    try:
        return run_check(model, policy, options)
    except Cancelled as cancelled:
        if cancelled.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


@redact_exceptions
def run_check(model: ModelSource, policy: PolicySource, options: Options, inputs: Inputs | None = None) -> Report:
    """Check `model` into `options.output`. A command that has already loaded it and its data passes `inputs`."""
    is_rank_zero = detect_cluster(options).rank == 0
    with handle_signals():
        references.reject_baseline_in_output(options)
        command = _CheckCommand(model, policy, options, inputs)
        if not is_rank_zero:
            return command.evaluate_model(references.load_sources(options))
        with lock_output_directory(Path(options.output)):
            return command.run_rank_zero()


class _CheckCommand:
    """Each stage stores what it has loaded, so that an error in a later stage can still be reported."""

    def __init__(
        self, model_source: ModelSource, policy_source: PolicySource, options: Options, inputs: Inputs | None
    ) -> None:
        self._start_time = time.perf_counter()
        self._model_source, self._policy_source, self._options = model_source, policy_source, options
        self._output = Path(options.output)
        self._run = references.create_run_info(model_source, policy_source, options)
        self._inputs = inputs
        self._policy: Policy | None = inputs.policy if inputs else None
        self._has_report = False

    def run_rank_zero(self) -> Report:
        try:
            return self.evaluate_model(self._prepare_output_directory())
        except BaseException as error:
            failure = normalize_exception(error)
        if not self._has_report:
            self._finish_run(self._build_error_report(str(failure)), failure)
        raise failure

    def evaluate_model(self, sources: Sequence[TransferSource]) -> Report:
        options = self._options
        self._policy = self._policy or references.load_gating_policy(self._policy_source, options)
        baseline_report = references.load_baseline_report(options)
        from segguard.commands.baseline import BaselineLoader

        loader = BaselineLoader(self._model_source, self._policy, options, baseline_report)
        self._inputs = self._inputs or loader.load_inputs()
        baseline = loader.build_baseline(self._inputs)
        run = self._run
        if is_model_uri(self._inputs.model.source):
            run = run.model_copy(update={"model": self._inputs.model.source})  # with its alias resolved to a version
        return self._inputs.evaluate_model(
            self._output,
            options,
            baseline=baseline,
            sources=sources,
            run=run,
            prunes_store=True,
            on_report=self._finish_run,
        )

    def _prepare_output_directory(self) -> list[TransferSource]:
        """Replace the previous report with an error report, which a killed check leaves behind. Return the sources."""
        try:
            rotate_report(self._output)
            retain_previous_run(self._output)
            return references.load_sources(self._options)  # one may be the report that is replaced next
        finally:
            write_report(self._build_error_report("The check started but has not finished."), self._output)

    def _build_error_report(self, message: str) -> Report:
        fields: dict[str, Any] = {"name": "policy", "class_mean": self._options.class_mean}
        run_fields = self._run.model_dump()
        if policy := self._policy:
            fields |= {"name": policy.name, "ground_truth": policy.data.ground_truth}
            run_fields |= {"policy": dump_policy(policy), "seed": policy.seed}
        return Report(verdict="error", error=message, run=RunInfo(**run_fields), **fields)

    def _finish_run(self, report: Report, failure: Failure | None) -> None:
        """Publish `report`. If that fails, leave no verdict in the output directory, and raise."""
        self._has_report = True
        report.run.seconds = time.perf_counter() - self._start_time
        try:
            self._publish_report(report, failure)
            if report.verdict != "error" and report.is_complete:
                delete_retained_runs(self._output)
        except BaseException as error:
            failure = failure or normalize_exception(error)
            update = {"verdict": "error", "error": f"The results were not all written: {failure}"}
            invalidate_report(report.model_copy(update=update), self._output)
        else:
            return
        raise failure

    def _publish_report(self, report: Report, failure: Failure | None) -> None:
        """Send `report` to the output directory, the console and MLflow. An MLflow error changes no verdict."""
        options, output = self._options, self._output
        write_report(report, output)  # first, because MLflow can be slow
        if options.is_preliminary:
            return
        is_cancelled = isinstance(failure, Cancelled)
        has_results = report.clean is not None or isinstance(failure, RunError)
        link = self._call_mlflow(open_run, report) if options.mlflow and has_results and not is_cancelled else None
        if link:
            report.run.mlflow_url = link.url
            write_report(report, output)
        image_reader = None
        if self._inputs and report.images and not is_cancelled:
            image_reader = ReportImageReader(report, ResultStore(output), self._inputs.dataset)
        write_report_files(report, output, image_reader)
        if options.prints_tables and not options.quiet and report.clean:
            console.print_report(report, output)
        if link and self._call_mlflow(upload_report, report, output) and not options.quiet:
            console.print_line(str(link))

    def _call_mlflow[Result](self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return function(*arguments)
        except SegguardError as error:
            command = f"segguard upload {shlex.quote(str(self._output))}"
            console.print_warning(f"{error} The verdict stands. Send the results later with: {command}")
            return None

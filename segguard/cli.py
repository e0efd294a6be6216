"""The command line. Each command imports its implementation when it runs, so that `--help` is instant."""

import atexit
import gc
import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from segguard.config.options import OPTION_SPECS, Options, OptionSpec
from segguard.errors import normalize_exception
from segguard.utils.logging import escape_console_output, register_credentials
from segguard.utils.process import handle_signals

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
MODEL_HELP = (
    "A checkpoint, an exported model, a transformers directory or id, an MLflow runs:/ or models:/ URI, "
    "http://HOST/v2/models/NAME or package.module:function."
)
_POSITIVE_TYPES: dict[type | None, click.ParamType] = {
    int: click.IntRange(1),
    float: click.FloatRange(0, min_open=True),
}

# Groups of the options that `config.options` declares.
_LOADING_OPTIONS = ("config", "data", "device", "imports", "trust_code")
_RUNNING_OPTIONS = ("devices", "deterministic", "exact", "batch_size")
_REPORTING_OPTIONS = ("mlflow", "quiet")

_model_option = click.option("--model", required=True, help=MODEL_HELP)
_models_option = click.option(
    "--model", "models", required=True, multiple=True, help=f"{MODEL_HELP} Repeat it for more."
)
_policy_option = click.option(
    "--policy", required=True, metavar="FILE|NAME", help="A policy's YAML file, or a shipped one, such as driving."
)


def _add_options(*names: str) -> Decorator:
    """Add the declared options of these names to a command."""

    def decorate_command(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(names):
            command = _create_option(OPTION_SPECS[name])(command)
        return command

    return decorate_command


def _create_option(spec: OptionSpec) -> Decorator:
    flag = f"--{spec.flag_name}"
    if spec.is_flag:
        flags = f"{flag}/--no-{spec.flag_name}" if spec.default else flag
        return click.option(flags, spec.name, is_flag=True, default=spec.default, help=spec.description)
    return click.option(
        flag,
        spec.name,
        type=_POSITIVE_TYPES.get(spec.number_type, str),
        default=spec.default,
        show_default=bool(spec.default),
        multiple=spec.is_repeatable,
        metavar=spec.metavar,
        help=spec.description,
    )


def _create_list_option(flag: str, metavar: str, description: str) -> Decorator:
    """Create an option whose value is a comma-separated list."""

    def split_value(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
        return None if text is None else [entry.strip() for entry in text.split(",")]

    return click.option(flag, metavar=metavar, callback=split_value, help=description)


def _create_output_directory_option(default: str) -> Decorator:
    return _create_option(replace(OPTION_SPECS["output"], default=default))


def _create_output_file_option(default: str) -> Decorator:
    return click.option(
        "--output", default=default, show_default=True, type=Path, metavar="FILE", help="The policy to write."
    )


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="segguard")
def commands() -> None:
    """The robustness gate for semantic-segmentation models.

    Exit codes: 0 every rule passed, 1 a threshold is breached, 2 bad input, 3 the run could not finish or
    cannot be trusted, 128 + signal cancelled.
    """


@commands.command()
@_model_option
@_policy_option
@_add_options(*OPTION_SPECS)
@click.option("--dry-run", is_flag=True, help="Validate everything and estimate the cost, without a verdict.")
def check(model: str, policy: str, dry_run: bool, **values: Any) -> int:
    """Attack a model under a policy, and fail on a breached threshold."""
    from segguard.commands.check import run_check
    from segguard.commands.references import load_gating_policy

    options = Options(**values)
    if not dry_run:
        return run_check(model, policy, options).exit_code
    validated_policy = load_gating_policy(policy, options)
    from segguard.commands.dry_run import run_dry_run

    run_dry_run(model, validated_policy, options)
    return 0


@commands.command()
@click.option("--model", required=True, help="A checkpoint, a transformers directory or id, or an MLflow URI.")
@_policy_option
@click.option("--train", required=True, type=Path, metavar="DIR", help="Training data, laid out as the policy's.")
@click.option("--output", required=True, type=Path, metavar="PATH", help="The new checkpoint. It must not exist.")
@click.option("--minutes", type=float, metavar="N", help="How long to train. The final checks come on top.")
@click.option("--steps", type=int, metavar="N", help="How many steps to train for.")
@click.option(
    "--max-clean-drop",
    type=click.FloatRange(0, 1),
    default=0.02,
    show_default=True,
    help="The clean mIoU that robustness may cost.",
)
@click.option(
    "--batch-size", type=click.IntRange(1), default=6, show_default=True, help="Crops in a step, on each device."
)
@click.option(
    "--input-filter",
    is_flag=True,
    help="Tune defective-pixel correction, and train behind it if a duration is given and the model can be trained.",
)
@_add_options("overrides", *_LOADING_OPTIONS, "devices", "baseline", *_REPORTING_OPTIONS)
def harden(model: str, policy: str, minutes: float | None, steps: int | None, **values: Any) -> int:
    """Fine-tune a checkpoint against a policy's threats, and check it before and after.

    It exits 0 if it wrote a better model, whether or not that passes the gate. If none is better within
    --max-clean-drop, it writes nothing and exits 1.
    """
    from segguard.commands.harden import HardenOptions, harden_model
    from segguard.training.module import TrainingDuration

    names = "train", "output", "max_clean_drop", "batch_size", "input_filter"
    harden_values = {name: values.pop(name) for name in names}
    is_filter_only = harden_values["input_filter"] and minutes is None and steps is None
    settings = HardenOptions(duration=None if is_filter_only else TrainingDuration(minutes, steps), **harden_values)
    return harden_model(model, policy, settings, Options(**values))


@commands.command()
@click.argument("output", metavar="OUTPUT_DIR")
@click.option("--save-images", metavar="DIR", help="Write each attack's last images as DIR/scenario/attack/name.png.")
@click.option("--save-worst", metavar="DIR", help="Write the pooled worst case as DIR/scenario/name.png.")
@click.option("--save-objects", metavar="DIR", help="Write the image that hides each missed object with fewest pixels.")
@click.option("--model", help="The model, if it has moved.")
@click.option("--baseline", help="The model whose preprocessing an exported model took, if it has moved.")
@_add_options(*_LOADING_OPTIONS)
def replay(output: str, **values: Any) -> None:
    """Rebuild a check's attacked images and reproduce its metrics and its verdict."""
    from segguard.commands.replay import replay as replay_check

    difference = replay_check(output, **{name: value for name, value in values.items() if value is not None})
    click.echo(
        f"All images are within budget; metrics and verdict are reproduced (largest difference {difference:.2g})."
    )


@commands.command()
@_create_output_directory_option("reports/demo")
@click.pass_context
def demo(context: click.Context, output: str) -> Any:
    """Check a small bundled model on generated street scenes."""
    from segguard.demo import write_demo

    model, policy, strict_policy = map(str, write_demo(Path(output)))
    arguments = ["--model", model, "--policy", policy, "--output", output]
    click.echo(f"$ segguard check {shlex.join(arguments)}")
    exit_code = check.invoke(check.make_context("check", arguments, context))
    click.echo(f"To see a gate fail, run the same command with --policy {shlex.quote(strict_policy)}")
    return exit_code


@commands.command()
@click.option("--model", help=MODEL_HELP)
@click.option("--policy", metavar="NAME", help="Copy this shipped policy, in place of measuring a --model.")
@_add_options(*_LOADING_OPTIONS)
@_create_output_file_option("policy.yaml")
@_create_option(replace(OPTION_SPECS["max_minutes"], description="Write a policy whose check fits this time here."))
@click.option("--factory", metavar="MODULE:NAME", help="What builds the network for a plain state dict.")
@_create_list_option("--classes", "A,B,...", "The class names, in the order of the model's outputs.")
@_create_list_option("--mean", "R,G,B", "As in training: for each channel, a fraction of the full range.")
@_create_list_option("--std", "R,G,B", "As in training: for each channel, a fraction of the full range.")
@_create_list_option("--size", "H,W", "The size to which images are resized for the model.")
@click.option("--channels", metavar="rgb|bgr", help="The channel order that the model takes.")
@click.option("--prefix", help="Load only the weights whose keys start with this.")
@click.option("--ignore-index", type=int, metavar="N", help="The mask value that is never scored.")
@click.option("--bit-depth", type=int, metavar="N", help="The sensor's bits per value, if the files have more.")
def init(model: str | None, policy: str | None, output: Path, **values: Any) -> None:
    """Write a commented policy for a model and a data folder, or copy a shipped one."""
    from segguard.commands.init import DATA_KEYS, MODEL_KEYS, copy_policy, write_policy

    model_settings, data_settings = (
        {key: value for key in keys if (value := values.pop(key)) is not None} for keys in (MODEL_KEYS, DATA_KEYS)
    )
    if model and not policy:
        click.echo(write_policy(model, model_settings, data_settings, output, Options(**values)))
    elif policy and not (model or model_settings or data_settings):
        click.echo(copy_policy(policy, output, Options(**values)))
    else:
        raise click.UsageError("Give either --model and what describes it, or --policy.")


@commands.command()
@_model_option
@_policy_option
@_create_output_file_option("calibrated.yaml")
@_add_options("overrides", *_LOADING_OPTIONS, *_RUNNING_OPTIONS, "max_minutes")
def calibrate(model: str, policy: str, output: Path, **values: Any) -> None:
    """Find the largest budget that the critical classes withstand, and propose thresholds there."""
    from segguard.commands.calibrate import calibrate_policy

    calibrate_policy(model, policy, output, Options(**values))


@commands.command()
@_models_option
@_policy_option
@_create_output_directory_option("reports/compare")
@_add_options("overrides", *_LOADING_OPTIONS, *_RUNNING_OPTIONS, "resume", *_REPORTING_OPTIONS)
def compare(models: tuple[str, ...], policy: str, **values: Any) -> None:
    """Run one policy on several models, and show which differences are significant."""
    from segguard.commands.compare import compare_models

    compare_models(models, policy, Options(**values))


@commands.command()
@_models_option
@_policy_option
@_create_output_directory_option("reports/benchmark")
@_create_list_option(
    "--tables",
    "NAME,...",
    "Any of attacks, classes, rewards, sparsity, sweep and cloaking, or all. Defaults to the first four.",
)
@click.option("--seeds", type=click.IntRange(1), default=1, metavar="N", help="Repeat the attacks with N seeds.")
@click.option("--dry-run", is_flag=True, help="Validate everything and estimate the cost, without running it.")
@_add_options("overrides", *_LOADING_OPTIONS, *_RUNNING_OPTIONS, "resume", *_REPORTING_OPTIONS)
def benchmark(
    models: tuple[str, ...], policy: str, tables: list[str] | None, seeds: int, dry_run: bool, **values: Any
) -> None:
    """Compare all attacks on one or more models, as the papers do."""
    from segguard.commands.benchmark import run_benchmark

    run_benchmark(models, policy, Options(**values), tables, seeds, dry_run)


@commands.command()
@click.option("--model", required=True, metavar="URI", help="models:/NAME/VERSION, models:/NAME@ALIAS or models:/m-ID.")
@_policy_option
@_add_options("overrides", "config", "data", "imports", "trust_code")
def verify(model: str, policy: str, **values: Any) -> int:
    """Exit 0 only if a recorded check passed a registered model under this policy. It runs no attack."""
    from segguard.commands.verify import verify_model
    from segguard.reporting.console import print_line

    verification = verify_model(model, policy, Options(**values))
    for line in verification.lines:
        print_line(line)
    return verification.exit_code


@commands.command()
@click.argument("output", metavar="OUTPUT_DIR", type=Path)
def upload(output: Path) -> None:
    """Send a finished check to MLflow. Sending it twice makes one run."""
    from segguard.results.report import Report
    from segguard.tracking.upload import upload_report

    click.echo(upload_report(Report.load(output), output.parent if output.is_file() else output))


@commands.command()
def schema() -> None:
    """Print the policy's JSON Schema, for editors."""
    from segguard.policy.loading import build_json_schema

    click.echo(json.dumps(build_json_schema(), indent=1))


@escape_console_output()
def run(arguments: list[str]) -> int:
    """Run a command and return its exit code. Only a breach gives 1, so click's own handling is bypassed."""
    register_credentials(*arguments)
    try:
        with handle_signals(), commands.make_context("segguard", arguments) as context:
            return int(commands.invoke(context) or 0)
    except click.exceptions.Exit as finished:
        return finished.exit_code
    except click.ClickException as error:
        error.show(sys.stderr)
        return 2
    except BaseException as error:
        if os.environ.get("SEGGUARD_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        failure = normalize_exception(error)
        with suppress(OSError):
            click.echo(f"Error: {failure}", err=True)
        return failure.exit_code


def main() -> None:
    atexit.register(gc.freeze)  # otherwise the last garbage collection traverses torch, which takes about a second
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))

"""`segguard init`: a first policy, measured on a model and a data directory or copied from a shipped one."""

import json
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segguard.config.options import Options, PathLike
from segguard.data.layouts import detect_layout
from segguard.errors import InputError, MissingModelSettingError
from segguard.policy import Policy, load_policy
from segguard.policy.editing import parse_values, read_policy_text, update_policy_text
from segguard.policy.loading import get_shipped_policy
from segguard.results.report import CleanMetrics
from segguard.utils.files import require_local_path, require_new_path, write_file

if TYPE_CHECKING:
    from segguard.commands.inputs import Inputs

MODEL_KEYS = ("factory", "prefix", "classes", "mean", "std", "size", "channels")  # each is an option of `init`
DATA_KEYS = ("ignore_index", "bit_depth")
DEFAULT_IGNORE_INDEX = 255
MIN_CLEAN_FRACTION, MIN_ROBUST_FRACTION = 0.95, 0.5  # of the measured clean mIoU
PLACEHOLDER_THRESHOLDS = {"min_clean_miou": "0.475", "min_robust_miou": "0.25"}

SEARCH_SCENARIO = "sparse"
# (queries, minimum images), in order of preference. Fewer queries than the last would be too weak an attack.
CHECK_SIZES = ((200, 100), (100, 50), (50, 20), (20, 2))
DEFAULT_QUERIES, DEFAULT_SAMPLE = CHECK_SIZES[0]
TIMED_IMAGES = {"cpu": 3, "cuda": 32}  # enough to fill a batch
TIME_FRACTION = 0.6  # of `--max-minutes` for the attacks; the rest covers validation, reports and timing noise

_CLEAN_SCENARIOS = {"clean": {"budget": {"sparsity": 0, "queries": 1}, "attacks": ["noise"]}}  # they change no pixel
_PARTIAL_MARKER = "# segguard-init: partial. Describe the model, then run the same `segguard init` to measure it.\n"
_CRITICAL_CLASS_PATTERN = (
    r"person|people|pedestrian|rider|(bi|motor)?cycl(e|ist)|motorbike|traffic.?(light|sign)|car|truck|bus|train"
)
_MODEL_HINTS = {
    "factory": "my_package.models:build   # for a weights file: called without arguments",
    "classes": "[background, person]      # in the order of the outputs",
    "mean": "[0.485, 0.456, 0.406]        # as in training, on the 0-1 scale",
    "std": "[0.229, 0.224, 0.225]",
    "size": "[512, 1024]                  # height and width; leave out to keep each image's own",
}
_POLICY_TEMPLATE = """\
# A segguard policy. For completion in an editor, run: segguard schema > policy.schema.json
{marker}version: 1
name: {name}
seed: 0
{model}
data:
  format: {format}
  root: {root}  # from this file's directory; --data replaces it
  ignore_index: {ignore_index}  # the mask value that is never scored
  sample: {sample}  # a seeded subset that covers every labelled class it can

# Reported first, and attacked one at a time as well.
critical_classes: []

# `segguard init` starts the thresholds at {clean_fraction:.0%} and {robust_fraction:.0%} of the clean mIoU.
# `segguard calibrate` replaces them and the budgets, from real attacks on this model.
scenarios:
  sparse:
    # At most this fraction of an image's pixels, and of each class, may change, within this many model calls.
    budget: {{sparsity: 0.005, queries: {queries}}}
    thresholds:
      min_clean_miou: {min_clean_miou}
      min_robust_miou: {min_robust_miou}
      # classes:
      #   person: {{min_robust_iou: 0.2, max_iou_drop: 0.4}}
  camera:
    # Each image counts with its worst corruption. Severities range from 1 to 5.
    budget: {{corruptions: [defocus_blur, motion_blur, low_light, sensor_noise], severity: 1}}
    thresholds:
      min_robust_miou: {min_robust_miou}
"""


@dataclass(frozen=True)
class CheckSize:
    query_count: int  # of `SEARCH_SCENARIO`
    image_count: int
    seconds: float  # estimated, for the attacks


def copy_policy(name: str, output: Path, options: Options) -> str:
    """Copy a shipped policy, with `--data` as its root if that is given. Return the message for the user."""
    require_new_path(output)
    text = get_shipped_policy(name).read_text(encoding="utf-8")
    if options.data is not None:
        root = _format_value(_get_relative_root(_require_data_directory(options), output))
        text = re.sub(r"(?m)(?<=^  root: ).*", lambda _: root, text)
    write_file(output, text.encode())
    return f"Wrote {output}. Its thresholds are starting points: segguard calibrate proposes your model's own."


def write_policy(
    model: str, model_settings: Mapping[str, Any], data_settings: Mapping[str, Any], output: Path, options: Options
) -> str:
    """Write a policy whose `model` section is `model_settings`, or complete a partial one. Return the message."""
    partial_text = _read_partial_policy(output)
    text = partial_text or _render_template(model_settings, output, options, is_partial=False)
    values = parse_values(text)
    if partial_text and model_settings:
        values["model"] = values.get("model", {}) | _validate_model_settings(model_settings)
    if partial_text and options.data is not None:
        values["data"]["root"] = _get_relative_root(_require_data_directory(options), output)
    values["data"] |= data_settings
    try:
        hint = _measure_values(model, values, output, options, "ignore_index" not in data_settings and not partial_text)
    except MissingModelSettingError as error:
        flags = ", ".join(f"--{key}" for key in _MODEL_HINTS)
        hint = (
            f"It is partial: its thresholds are placeholders. {error} Fill in its model section or pass the missing "
            f"options ({flags}), then run init again to complete it."
        )
        if not partial_text:
            text = _render_template(model_settings, output, options, is_partial=True)
            values["model"] = parse_values(text)["model"]
    else:
        for line in (_PARTIAL_MARKER, *map(_format_hint, _MODEL_HINTS)):
            text = text.replace(line, "")
    write_file(output, update_policy_text(text, values).encode(), lambda path: read_policy_text(path) == partial_text)
    return f"Wrote {output}. {hint}"


def _read_partial_policy(output: Path) -> str | None:
    """Return the text of a partial policy at `output`. Any other existing file is rejected."""
    require_local_path(output)
    if output.is_file(follow_symlinks=False):
        with suppress(UnicodeError):
            if _PARTIAL_MARKER in (text := read_policy_text(output)):
                load_policy(output, data=output.parent)  # reports an invalid edit with its line
                return text
    require_new_path(output)
    return None


def _render_template(model_settings: Mapping[str, Any], output: Path, options: Options, is_partial: bool) -> str:
    root = _require_data_directory(options)
    return _POLICY_TEMPLATE.format(
        marker=_PARTIAL_MARKER if is_partial else "",
        name=_format_value(output.stem),
        model=_format_model_section(model_settings, includes_hints=is_partial),
        format=detect_layout(root),
        root=_format_value(_get_relative_root(root, output)),
        ignore_index=DEFAULT_IGNORE_INDEX,
        sample=DEFAULT_SAMPLE,
        queries=DEFAULT_QUERIES,
        clean_fraction=MIN_CLEAN_FRACTION,
        robust_fraction=MIN_ROBUST_FRACTION,
        **PLACEHOLDER_THRESHOLDS,
    )


def _measure_values(
    source: str, values: dict[str, Any], output: Path, options: Options, uses_model_ignore_index: bool
) -> str:
    """Replace the placeholders in the policy's `values` with measured ones. Return the hint for the user."""
    root = options.data or load_policy(output).data.root
    policy = _load_without_rules(values, root)
    from segguard.commands.inputs import open_inputs, open_model
    from segguard.models.formats.mmseg.dataset import get_test_dataset

    model, loader = open_model(source, policy.model, policy.data.format, options)
    if uses_model_ignore_index:
        values["data"]["ignore_index"] = get_test_dataset(model.config).get("ignore_index", DEFAULT_IGNORE_INDEX)
    critical_classes = values.get("critical_classes") or _select_critical_classes(model.classes)
    inputs = open_inputs(model, loader, _load_without_rules(values | {"critical_classes": critical_classes}, root))

    size = _choose_check_size(inputs, options)
    if options.max_minutes:
        values["data"]["sample"] = size.image_count
        if SEARCH_SCENARIO in values["scenarios"]:
            values["scenarios"][SEARCH_SCENARIO]["budget"]["queries"] = size.query_count
    policy = _load_without_rules(values | {"scenarios": _CLEAN_SCENARIOS}, root)
    is_subset = size.image_count < len(inputs.dataset)
    clean = _measure_clean_metrics(open_inputs(model, loader, policy, None if is_subset else inputs), options)

    if not values.get("critical_classes"):
        values["critical_classes"] = [name for name in critical_classes if clean.iou[name]]
    fractions = {"min_clean_miou": MIN_CLEAN_FRACTION, "min_robust_miou": MIN_ROBUST_FRACTION}
    for thresholds in (scenario.get("thresholds", {}) for scenario in values["scenarios"].values()):
        for key, fraction in fractions.items():
            if thresholds.get(key) == PLACEHOLDER_THRESHOLDS[key]:
                thresholds[key] = math.floor(1000 * fraction * clean.miou) / 1000
    return (
        f"The clean mIoU is {clean.miou:.3f} on {size.image_count} images; if you expect more, check how the model and "
        f"the data are described. The attacks take about {timedelta(seconds=round(size.seconds))} on this machine"
        f"{'' if options.max_minutes else '; init --max-minutes N writes a policy that fits N minutes'}. "
        "Review the critical classes and thresholds, or run segguard calibrate."
    )


def _choose_check_size(inputs: Inputs, options: Options) -> CheckSize:
    """Time the attacks on a few images. Return the policy's own size, or the first of `CHECK_SIZES` that fits."""
    from segguard.commands.dry_run import estimate_costs
    from segguard.engine.cluster import resolve_device

    available_seconds = TIME_FRACTION * options.remaining_seconds  # a check too has to load the model and the data
    dataset, search = inputs.dataset, inputs.policy.scenarios.get(SEARCH_SCENARIO)
    timed_count = min(TIMED_IMAGES[resolve_device(options.device).partition(":")[0]], len(dataset))
    subset = replace(dataset, samples=dataset.samples[:timed_count], slices={})
    costs = estimate_costs(replace(inputs, dataset=subset), replace(options, max_minutes=None))
    policy_queries = (search.budget.queries if search else None) or DEFAULT_QUERIES
    policy_seconds = sum(cost.seconds for cost in costs) / timed_count
    if not options.max_minutes:
        return CheckSize(policy_queries, len(dataset), policy_seconds * len(dataset))

    search_seconds = sum(cost.query_seconds for cost in costs if cost.scenario == SEARCH_SCENARIO) / timed_count
    for query_count, min_images in CHECK_SIZES:
        image_seconds = policy_seconds + search_seconds * (query_count / policy_queries - 1)
        image_count = int(min(available_seconds / image_seconds, len(dataset)))
        if image_count >= min(min_images, len(dataset)):
            return CheckSize(query_count, image_count, image_count * image_seconds)
    min_images = min(min_images, len(dataset))
    required_minutes = options.max_minutes + (min_images * image_seconds - available_seconds) / TIME_FRACTION / 60
    raise InputError(
        f"No check fits --max-minutes {options.max_minutes:g} on this machine: the smallest, {query_count} queries on "
        f"{min_images} images, needs about {math.ceil(10 * required_minutes) / 10:g}. Raise it, or use a faster device."
    )


def _measure_clean_metrics(inputs: Inputs, options: Options) -> CleanMetrics:
    with tempfile.TemporaryDirectory(prefix="segguard-") as directory:
        clean = inputs.evaluate_model(Path(directory), replace(options, max_minutes=None, quiet=True)).clean
    assert clean is not None
    return clean


def _select_critical_classes(classes: Sequence[str]) -> list[str]:
    return [name for name in classes if re.fullmatch(_CRITICAL_CLASS_PATTERN, name, re.IGNORECASE)]


def _load_without_rules(values: Mapping[str, Any], root: PathLike | None) -> Policy:
    scenarios = {name: scenario | {"thresholds": {}} for name, scenario in values["scenarios"].items()}
    return load_policy({**values, "report_only": True, "scenarios": scenarios}, root)


def _require_data_directory(options: Options) -> Path:
    if options.data is None or not Path(options.data).is_dir():
        raise InputError(f"--data must name the data directory; it is {options.data or 'missing'}.")
    return Path(options.data)


def _validate_model_settings(model_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, which the command line gives as text, with their types."""
    policy = load_policy({"report_only": True, "model": dict(model_settings), "scenarios": _CLEAN_SCENARIOS})
    validated = policy.model.model_dump(mode="json")
    return {key: validated[key] for key in model_settings}


def _format_model_section(model_settings: Mapping[str, Any], includes_hints: bool) -> str:
    """With `includes_hints`, the missing keys are listed as comments."""
    # A section that contains only comments would be null.
    values = _validate_model_settings({"channels": "rgb", **model_settings} if includes_hints else model_settings)
    lines = [f"  {key}: {_format_value(value)}\n" for key, value in values.items()]
    if includes_hints:
        lines += [_format_hint(key) for key in _MODEL_HINTS if key not in values]
    return "\n# What the model's file does not say about itself.\nmodel:\n" + "".join(lines) if lines else ""


def _format_hint(key: str) -> str:
    return f"  # {key}: {_MODEL_HINTS[key]}\n"


def _get_relative_root(root: Path, policy_path: Path) -> str:
    """A symbolic link below the working directory is kept, since its target can differ between machines."""
    keeps_links = not root.is_absolute() and os.pardir not in root.parts
    return os.path.relpath(root.absolute() if keeps_links else root.resolve(), policy_path.resolve().parent)


def _format_value(value: Any) -> str:
    """JSON is valid YAML, and quotes whatever needs it."""
    return json.dumps(value, ensure_ascii=False)

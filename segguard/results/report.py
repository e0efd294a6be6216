"""The schema of `report.json`, from which every other output is rendered.

Field names are stored keys of format 1. They cannot be renamed, and a new field needs a default.
"""

import codecs
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, computed_field, model_validator

from segguard.errors import InputError, redact_exceptions
from segguard.threats import parse_budget
from segguard.utils import limits
from segguard.utils.files import require_local_path, write_file
from segguard.utils.logging import redact, redact_urls
from segguard.utils.pixel_format import RGB8, PixelFormat

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_VERSION = 1
REPORT_FILE = "report.json"
Verdict = Literal["pass", "fail", "error"]
Hash = Annotated[str, Field(pattern="^[0-9a-f]+$")]  # it becomes part of a path
UntestedCode = Literal[
    "no_baseline", "not_in_baseline", "undefined", "cannot_fail", "untried_objects", "no_queries", "no_bound"
]
SKIPPED_CODES = ("no_baseline", "not_in_baseline")  # such a rule awaits a baseline, and does not prevent a pass
ClassMean = Literal["clean", "present"]
ClassMetrics = dict[str, float | None]  # by class name; None where absent from ground truth and prediction
IouCounts = list[list[list[int]]]  # image, class, (intersection, union)


class CleanMetrics(BaseModel):
    miou: float
    iou: ClassMetrics


class CurvePoint(BaseModel):
    queries: int
    robust_miou: float
    iou: ClassMetrics
    sparsity: float


class CloakingMetrics(BaseModel):
    """One class at one epsilon, over the images in which the model predicts the class."""

    class_name: str
    epsilon: int
    images: int
    cloaked_mean: float
    cloaked_std: float
    preserved_mean: float
    preserved_std: float


class AttackedImage(BaseModel):
    """An attack's final candidate for one image."""

    queries: int
    sparsity: float
    counts: dict[str, tuple[int, int]]  # (intersection, union) by class name, for the classes that occur


class AttackResult(BaseModel):
    """The metrics of an attack's final candidates."""

    name: str
    version: int
    access: str  # "labels" or "gradients"
    searches: bool  # False for noise, corruptions and transfer
    finished: bool  # False when the run stopped before this attack's last round
    robust_miou: float
    iou: ClassMetrics
    sparsity: float
    queries: float
    seconds: float
    curve: list[CurvePoint]
    reverted_per_step: list[float] = []  # accumulating attacks: mean pixels that reverted to the clean label
    cloaking: list[CloakingMetrics] = []
    images: list[AttackedImage] = []  # in the order of Report.images

    @model_validator(mode="before")
    @classmethod
    def _fill_legacy_fields(cls, values: Any) -> Any:
        return {"searches": values.get("name") != "noise", **values} if isinstance(values, dict) else values


class Selection(BaseModel):
    """The stored candidate that a worst case selects for one image."""

    attack: str | None  # None if no candidate is worse than the clean image
    round: int  # index into Report.rounds
    candidate: int  # index into that round's stored result
    clean_miou: float | None  # of this image alone
    robust_miou: float | None
    sparsity: float


class ClassSelection(Selection):
    """The selection of one class's worst case, with that class's IoU in the image."""

    clean_iou: float | None
    robust_iou: float | None


class DetectedObject(BaseModel):
    image: int  # index into Report.images
    box: tuple[int, int, int, int]  # top, left, height, width
    area: int
    pixels_to_hide: int | None  # the minimum L0 norm of the candidates in which it is missed
    hidden_by: Selection | None  # that candidate


class SizeBucket(BaseModel):
    found: int
    lost: int


class MissedRun(BaseModel):
    """Consecutive frames in which one tracked object is missed."""

    images: list[int]  # indices into Report.images, in temporal order
    boxes: list[tuple[int, int, int, int]]  # the object's, in each of them
    attacks: dict[str, int]  # by attack: the frames in which it hides the object

    @computed_field  # type: ignore[prop-decorator]
    @property
    def frames(self) -> int:
        return len(self.images)


class TrackMetrics(BaseModel):
    """The objects of one class, followed through consecutive frames."""

    count: int
    max_frames: int  # of the longest track, which no run can exceed
    clean: MissedRun  # the longest run in which an object is not detected
    robust: MissedRun  # the longest in which it is not detected, or is missed under some attack


class ObjectMetrics(BaseModel):
    """The object metrics of one critical class."""

    annotated: int
    found: int  # detected in the clean images
    lost: int  # of those, missed in at least one candidate
    pixels_to_hide: list[int | None]  # for each detected object; None if it was never missed
    by_size: dict[str, SizeBucket]  # small, medium and large
    phantoms: int  # false-positive objects: the sum over images of the maximum over candidates
    clean_false_positives: int | None = None  # those of the clean predictions, which `phantoms` excludes
    false_positive_attacks: dict[str, int] = {}  # the images in which each attack adds the most
    each: list[DetectedObject]  # in the order of `pixels_to_hide`
    counts: list[tuple[int, int, int]]  # image, (annotated, detected, missed)
    tracks: TrackMetrics | None = Field(default=None, exclude_if=lambda tracks: tracks is None)  # for video


class WorstCase(BaseModel):
    robust_miou: float
    iou: ClassMetrics  # each class under its own worst selection
    wins: dict[str, int]  # by attack: the number of images for which it was selected
    class_wins: dict[str, dict[str, int]]  # the same for each critical class's own selection
    # By critical class, then by the other class, as fractions of the critical class's annotated pixels:
    turned_into: dict[str, dict[str, float]]  # its true positives that the attack relabeled
    taken_from: dict[str, dict[str, float]] = {}  # the false positives that the attack caused
    objects: dict[str, ObjectMetrics] = {}
    picks: list[Selection]  # in the order of the images
    class_picks: dict[str, list[ClassSelection]] = {}
    pooled_counts: IouCounts  # for paired comparisons with other runs
    class_counts: IouCounts


class SliceResult(WorstCase):
    """The worst case over one slice's images alone."""

    images: int
    members: list[int]  # index into Report.images
    clean_miou: float
    clean_iou: ClassMetrics


class ConfidenceBound(BaseModel):
    """The one-sided bound of a rule's value, on the side of its threshold."""

    level: float
    value: float
    is_cause_of_breach: bool  # the rule's value satisfies the threshold, but this does not


class SampleSize(BaseModel):
    images: int
    sequences: int | None  # None if the images are independent


class WaiverEntry(BaseModel):
    """A temporary, looser threshold for one rule."""

    threshold: float
    reason: str
    owner: str
    expires: str  # ISO 8601; the last UTC date on which it applies
    expired: bool  # when the run started; the rule then fails whatever its value


class RuleResult(BaseModel):
    rule: str  # "min_robust_miou", "classes.person.min_robust_iou" or "slices.dusk.min_robust_miou"
    kind: str  # the key in the policy
    figure: str  # the display name of the metric
    floor: bool  # the threshold is a minimum, not a maximum
    attacked: bool = True  # False if the clean images alone determine it
    compares: bool = False  # with a baseline
    counts_objects: bool = False
    is_integer: bool = Field(default=False, exclude_if=lambda is_integer: not is_integer)
    class_name: str | None
    slice: str | None = None
    value: float | None  # None: the metric is undefined, or its attack has not run
    threshold: float
    passed: bool | None  # None: the run stopped before that could be established, or the rule is `untested`
    untested: str | None = None  # why the rule could not be tested
    untested_code: UntestedCode | None = None  # the same, for programs
    interval: tuple[float, float] | None  # 95%, from resampling the sequences, or the images if there are none
    close: bool  # the threshold lies inside the interval
    bound: ConfidenceBound | None = None  # with the policy's `confidence_level`
    required_sample: SampleSize | None = None  # about how large a sample would settle a close rule
    cannot_fail: bool
    attack: str | None  # the attack selected most often for this rule's metric
    change: tuple[float, float] | None = None  # if the value is a difference: the values before and after
    clean_change: tuple[float, float] | None = None  # for a regression: the baseline's clean metric, and this run's
    protects_class: bool = False  # it limits, under attack and on all images, how much of its class may be missed
    waiver: WaiverEntry | None = None
    waived: bool = False  # `value` breaches `threshold`, but satisfies the waiver's
    # With a list of severities: the first at which `value` breaches `threshold`.
    first_breached_severity: int | None = Field(default=None, exclude_if=lambda severity: severity is None)

    def is_beyond(self, threshold: float) -> bool:
        """Return whether `value` breaches `threshold`. A bound or an expired waiver can fail the rule too."""
        return self.value is not None and (self.value < threshold if self.floor else self.value > threshold)

    def format_path(self, scenario_name: str) -> str:
        """Return the name by which a waiver refers to the rule, such as `sparse/person/min_robust_iou`."""
        slice_path = self.slice and f"slices/{self.slice}"
        return "/".join(filter(None, (scenario_name, slice_path, self.class_name, self.kind)))

    @model_validator(mode="after")
    def _fill_legacy_untested_code(self) -> RuleResult:
        if self.untested and not self.untested_code:
            lacks_baseline = self.compares and self.value is None
            self.untested_code = "cannot_fail" if self.cannot_fail else "no_baseline" if lacks_baseline else "undefined"
        return self

    @model_validator(mode="before")
    @classmethod
    def _fill_legacy_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "figure" in values:
            return values
        bound, _, metric = values["kind"].partition("_")
        traits = {"floor": bound == "min", "attacked": "clean" not in metric, "compares": metric == "regression"}
        return {**values, **traits, "figure": metric.replace("_", " ").replace("iou", "IoU")}


class WorstCaseSet(BaseModel):
    """The worst case of some attacks over all images, and over each slice."""

    worst_case: WorstCase
    slices: dict[str, SliceResult]


class SearchProgress(BaseModel):
    """An attack's last measured decrease of an IoU."""

    attack: str
    class_name: str | None  # None for mIoU
    queries: tuple[int, int]  # before and after
    iou: tuple[float, float]


class SeverityPoint(BaseModel):
    """The worst case over the corruptions at one severity and the milder ones of the budget."""

    severity: int
    robust_miou: float
    iou: ClassMetrics
    attack_miou: dict[str, float]  # by corruption, at this severity alone
    rule_values: dict[str, float]  # by `RuleResult.rule`; without clean and regression rules


class ScenarioResult(BaseModel):
    threat: str  # "sparse", "linf", "patch", "corruption" or a plugin's
    description: str  # of the budget
    budget: dict[str, Any]
    zero_budget: bool = False  # the budget allows no change
    access: str  # "labels" or "gradients": the highest access of any attack
    attacks: dict[str, AttackResult]  # empty if the run stopped before this scenario began
    worst_case: WorstCase
    slices: dict[str, SliceResult] = {}  # the weakest first
    without_transfer: WorstCaseSet | None = None  # of this run's own attacks, which regression rules compare
    rules: list[RuleResult]
    # Set if more queries would probably lower an IoU that a rule depends on.
    unconverged_search: SearchProgress | None = Field(default=None, exclude_if=lambda progress: progress is None)
    severity_curve: list[SeverityPoint] = Field(default=[], exclude_if=lambda curve: not curve)
    too_small: ClassMetrics  # critical class -> fraction of the images with it in which its cap is 0 pixels
    # A universal scenario only. Its metrics, and each of its lists by image, cover the scored images alone.
    train_images: list[str] = Field(default=[], exclude_if=lambda names: not names)  # on which it was fitted
    scored_images: list[int] = Field(default=[], exclude_if=lambda indices: not indices)  # into Report.images
    clean: CleanMetrics | None = Field(default=None, exclude_if=lambda clean: clean is None)  # of the scored images
    # The worst case's perturbation, relative to the output directory:
    perturbation_file: str | None = Field(default=None, exclude_if=lambda path: path is None)

    @property
    def is_universal(self) -> bool:
        return bool(self.budget.get("universal"))

    @property
    def image_indices(self) -> list[int]:
        """The index into `Report.images` of each entry of the lists by image."""
        return self.scored_images or list(range(len(self.worst_case.picks)))

    @property
    def changes_every_pixel(self) -> bool:
        """Whether the threat is dense, so that sparsity is not informative."""
        return self.threat in ("linf", "corruption")

    @model_validator(mode="before")
    @classmethod
    def _fill_legacy_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "threat" in values:
            return values
        threat = parse_budget(values["budget"])
        white_box = any(attack["access"] == "gradients" for attack in values["attacks"].values())
        access = "gradients" if white_box else "labels"
        described = {"threat": threat.kind, "description": threat.describe(), "zero_budget": threat.is_zero}
        return {**values, **described, "access": access}


def _redact_nested(redact_text: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_nested(redact_text, entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_nested(redact_text, entry) for entry in value]
    return redact_text(value) if isinstance(value, str) else value


Message = Annotated[str, AfterValidator(redact)]
Location = Annotated[str, AfterValidator(redact_urls)]  # a path or a URL, which `replay` may have to open


class ImageEntry(BaseModel):
    name: str
    key: Hash  # of the name, the pixels and the annotation
    height: int
    width: int
    sequence: str | None = None  # the video sequence; None for an independent image


class RoundEntry(BaseModel):
    """A finished pass over all images, stored in `results/<key>/<image key>.npz`. The first is clean."""

    key: Hash
    scenario: str | None
    attack: str | None
    last: bool  # the attack's final round


class RunInfo(BaseModel):
    """The inputs and settings that reproduce the run."""

    id: str
    started: str  # ISO 8601, UTC
    seconds: float = 0.0
    command: Message
    model: Location
    model_in_memory: bool = False
    model_sha256: str = ""
    trainable: bool = False  # `segguard harden` can read and write the model
    preprocessing_from: Location | None = None  # the baseline model that an exported model took it from
    config: Location | None = None
    config_sha256: str = ""
    imports: list[Message] = []
    data_sha256: str = ""
    instances_sha256: str = ""
    pixel_format: PixelFormat = RGB8  # of the images that the model was given
    baseline: Message | None = None  # as the user named it
    first_baseline: bool = False  # regression rules were left untested, to make a baseline
    transfer_from: list[Message] = []
    output: str = ""  # the directory, as the user named it
    mlflow_url: str | None = None
    git_commit: str | None = None
    ci_url: Location | None = None
    policy: Annotated[dict[str, Any], AfterValidator(partial(_redact_nested, redact_urls))] = {}
    policy_source: Location | None = None  # the policy's path or name; None if it was a Python object
    # The options that can change a result and differ from their defaults:
    options: Annotated[dict[str, Any], AfterValidator(partial(_redact_nested, redact))] = {}
    seed: int = 0
    device: str = ""
    workers: int = 1
    deterministic: bool = False
    search_paths: list[str] = []  # the precisions in which attacks searched
    total_queries: int = 0
    versions: dict[str, str] = {}

    @classmethod
    def start(cls, **fields: Any) -> Self:
        """Describe a run that starts now. Milliseconds order the checks that start in the same second."""
        return cls(id=uuid.uuid4().hex, started=datetime.now(UTC).isoformat(timespec="milliseconds"), **fields)


class ComparedCounts(BaseModel):
    """One model's worst case in a scenario or a slice, on the images and classes that both models have."""

    images: list[int]  # into Report.images
    clean_counts: IouCounts
    pooled_counts: IouCounts
    class_counts: IouCounts
    object_counts: dict[str, list[tuple[int, int, int]]]  # by class and image: (annotated, detected, missed)


class BaselineEntry(BaseModel):
    """The run that regression rules compare with."""

    id: str
    started: str
    model: str
    model_in_memory: bool = False
    model_sha256: str
    git_commit: str | None
    paired: bool = False  # its model was scored on this run's perturbations, which include its own
    unpaired_reason: Message | None = None  # why regression rules are one-sided
    classes: list[str] = []  # those that both models have, in the order of `counts`
    excluded_classes: list[str] = []  # those whose own regression rules are not tested
    added_images: list[str] = []
    removed_images: list[str] = []
    looser_rules: list[str] = []  # its rules that this run's policy relaxes or lacks
    counts: dict[str, dict[str, ComparedCounts]] = {}  # by scenario and slice, with "" for all images

    def get_counts(self, scenario: str, slice_name: str | None) -> ComparedCounts | None:
        """Return None until a paired baseline has been scored."""
        return self.counts.get(scenario, {}).get(slice_name or "")


class TrendEntry(BaseModel):
    """An earlier complete check with the same policy and data, as MLflow has it."""

    run_id: str  # MLflow's
    started: str  # ISO 8601, UTC
    values: dict[str, float]  # by `RuleResult.format_path`


class _FormatVersion(BaseModel):
    schema_version: int


class _RunSignature(BaseModel):
    id: str
    command: str


class _ReportSignature(_FormatVersion):
    """The fields that every format of `report.json` has."""

    verdict: Verdict
    run: _RunSignature


def read_verdict(path: Path) -> Verdict | None:
    """Return None if the file is not a report."""
    try:
        return _ReportSignature.model_validate_json(path.read_bytes()).verdict
    except ValidationError:
        return None


def is_report(path: Path) -> bool:
    return read_verdict(path) is not None


class Report(BaseModel):
    """The result of a check. After an error, it contains only the results that were verified before."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    name: str
    error: Message | None = None
    upper_bounds: bool = False  # the run stopped early, so more queries could only lower the robust metrics
    ground_truth: Literal["annotations", "prediction"] = "annotations"
    # mIoU is over the classes of the clean mean and any others predicted or, as in the papers, over those present.
    class_mean: ClassMean = "present"
    warnings: list[Message] = []
    clean: CleanMetrics | None = None
    clean_counts: IouCounts = []  # for paired comparisons with other runs
    scenarios: dict[str, ScenarioResult] = {}
    critical_classes: list[str] = []
    unprotected_classes: list[str] = []  # the policy's critical classes that no robust rule protects
    palette: list[tuple[int, int, int]] | None = None  # in the order of clean.iou
    reused_results: int | None = Field(default=None, exclude_if=lambda count: count is None)
    baseline: BaselineEntry | None = None
    trend: list[TrendEntry] = Field(default=[], exclude_if=lambda trend: not trend)  # the oldest first
    run: RunInfo
    images: list[ImageEntry] = []
    rounds: list[RoundEntry] = []

    @model_validator(mode="after")
    def _fill_legacy_class_area_source(self) -> Report:
        """Before that key existed, class caps applied to the prediction."""
        budgets = [scenario.budget for scenario in self.scenarios.values()]
        budgets += [scenario.get("budget", {}) for scenario in self.run.policy.get("scenarios", {}).values()]
        for budget in budgets:
            if budget.get("class_sparsity") not in (None, 1):
                budget.setdefault("class_area_source", "prediction")
        return self

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def is_complete(self) -> bool:
        """Whether every attack ran to its end on every image."""
        return self.clean is not None and not self.upper_bounds

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "error": 3}[self.verdict]

    @property
    def rules(self) -> list[tuple[str, RuleResult]]:
        """Every rule, with its scenario's name."""
        return [(name, rule) for name, scenario in self.scenarios.items() for rule in scenario.rules]

    @property
    def breaches(self) -> list[tuple[str, RuleResult]]:
        """Every breached rule, with its scenario's name."""
        return [(name, rule) for name, rule in self.rules if rule.passed is False]

    @property
    def waived_breaches(self) -> list[tuple[str, RuleResult]]:
        """Every breach that a waiver permits, with its scenario's name."""
        return [(name, rule) for name, rule in self.rules if rule.waived]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def report_only(self) -> bool:
        """Whether the policy has no rule, so that the verdict `pass` means only that the run completed."""
        return bool(self.run.policy.get("report_only"))

    def get_clean_metrics(self, scenario: ScenarioResult) -> CleanMetrics:
        """Return the clean metrics of the images that `scenario` scores."""
        clean = scenario.clean or self.clean
        assert clean is not None
        return clean

    def get_iou_drop(self, scenario: ScenarioResult, class_name: str) -> float | None:
        """Return a class's clean IoU minus its worst-case IoU."""
        clean, robust = self.get_clean_metrics(scenario).iou[class_name], scenario.worst_case.iou[class_name]
        return None if clean is None or robust is None else clean - robust

    def get_earlier_values(self, scenario_name: str, rule: RuleResult) -> list[float]:
        """Return a rule's values in the runs of `trend` that measured it."""
        path = rule.format_path(scenario_name)
        return [entry.values[path] for entry in self.trend if path in entry.values]

    def to_dataframe(self) -> pd.DataFrame:
        """Return the unrounded metrics, with one row for each scenario, attack, image and class."""
        from segguard.results.dataframe import build_dataframe

        return build_dataframe(self)

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def save(self, directory: Path) -> None:
        write_file(directory / REPORT_FILE, self.to_json(), is_report)

    @classmethod
    @redact_exceptions
    def load(cls, path: str | Path) -> Report:
        """Read a report from its file or its directory."""
        require_local_path(path)
        file = Path(path) / REPORT_FILE if Path(path).is_dir() else Path(path)
        try:
            if file.stat().st_size > limits.MAX_REPORT_BYTES:
                raise InputError(f"{file}: the maximum size of a report is {limits.MAX_REPORT_BYTES:,} bytes.")
            content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
            if (version := _FormatVersion.model_validate_json(content).schema_version) != SCHEMA_VERSION:
                raise InputError(f"{file}: report format {version} is from a later segguard. Upgrade it.")
            return cls.model_validate_json(content)
        except OSError as error:
            raise InputError(f"{file}: cannot read the report: {error.strerror}.") from None
        except ValidationError, KeyError, TypeError, AttributeError:
            raise InputError(f"{file}: not a complete segguard report. Pass a check's report.json.") from None

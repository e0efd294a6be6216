"""Each attack's settings. They are separate from the attacks so that a policy is checked without torch."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from segguard.config.base import Name, Section, UnitFraction, one_or_more, to_list
from segguard.corruptions import PERSISTENT_NAMES
from segguard.threats import Threat
from segguard.threats.corruption import CorruptionName
from segguard.threats.linf import LinfThreat

MIN_QUERIES_PER_STEP = 10
TRANSFER_KEY = "transfer"
Reward = Literal["discrepancy", "standard"]
WeavePart = Literal["pattern", "splice", "move", "focus"]


class AttackSettings(Section):
    """The keys that every attack takes."""

    name: str
    label: Name | None = None
    """The attack's key in reports. Needed when a scenario lists one attack twice."""

    @property
    def key(self) -> str:
        return self.label or self.name

    @property
    def is_persistent(self) -> bool:
        """Whether all frames of a video sequence get the same random stream."""
        return False

    def select_target_classes(self, critical_classes: Sequence[str], rule_classes: Sequence[str]) -> Sequence[str]:
        """Choose the classes to attack one at a time. `rule_classes` have a rule that requires this attack."""
        return critical_classes

    def plan_queries(self, budget: Threat, class_count: int) -> int:
        """Return the model calls for one image with `class_count` target classes, or raise ValueError."""
        if budget.queries is None:
            raise ValueError(f"{self.name} needs `queries` in the budget.")
        return budget.queries


class AutoSettings(AttackSettings):
    name: Literal["auto"] = "auto"


class HideSettings(AttackSettings):
    name: Literal["hide"] = "hide"


class FabricateSettings(AttackSettings):
    name: Literal["fabricate"] = "fabricate"

    def plan_queries(self, budget: Threat, class_count: int) -> int:
        if not class_count:
            raise ValueError("fabricate has no target class. List one in `critical_classes`.")
        return super().plan_queries(budget, class_count)


class NoiseSettings(AttackSettings):
    name: Literal["noise"] = "noise"
    kind: Literal["random", "hot", "dead"] = "random"
    """Corners of the color cube, white pixels or black pixels."""

    def plan_queries(self, budget: Threat, class_count: int) -> int:
        return 1


def _parse_weave_parts(value: Any) -> list[Any]:
    """Stored policies may name three kinds of move. Points still move unless all three are off."""
    kinds, parts = ("scatter", "clump", "grow"), to_list(value)
    others = [part for part in parts if part not in kinds]
    return [*others, "move"] if all(kind in parts for kind in kinds) else others


class WeaveSettings(AttackSettings):
    name: Literal["weave"] = "weave"
    without: Annotated[tuple[WeavePart, ...], BeforeValidator(_parse_weave_parts)] = ()
    """Parts to switch off, for ablations."""


class AccumulationSettings(AttackSettings):
    reward: Reward = "discrepancy"
    steps: PositiveInt = 100
    """The maximum number of steps. Without `cohort`, there is at most one for every ten queries."""

    def count_steps(self, queries: int) -> int:
        return min(self.steps, max(1, (queries + 1) // MIN_QUERIES_PER_STEP))


class AgentSettings(AccumulationSettings):
    learning_rate: PositiveFloat = 1e-5
    tolerance: NonNegativeFloat = 0.02
    """A relative gain in reward up to this counts as a stall."""
    patience: PositiveInt = 2
    """The consecutive stalls that end a step."""
    cohort: bool = False
    """Train one agent on the whole image set and end each step when it stalls, as the authors' code does."""

    def count_steps(self, queries: int) -> int:
        return self.steps if self.cohort else super().count_steps(queries)


class SegparSettings(AgentSettings):
    name: Literal["segpar"] = "segpar"
    pixels: Literal["mask", "box"] = "mask"
    """`box` sizes each class's step by its bounding box, as the authors' code does."""
    box_rate: UnitFraction = 0.0005
    """With `pixels: box`, the fraction of the box that a step changes."""
    pool: PositiveInt | Literal["all"] = 16
    """The candidate pixels for each one that a step changes. With `all`, the agent evaluates every pixel."""


class RfparSettings(AgentSettings):
    name: Literal["rfpar"] = "rfpar"
    reward: Reward = "standard"
    view: int = Field(default=32, ge=4, le=224, multiple_of=4)
    """The side of the image that the agent sees. The published agent sees 224."""


class PixleSettings(AccumulationSettings):
    name: Literal["pixle"] = "pixle"


class SparseRsSettings(AccumulationSettings):
    name: Literal["sparse_rs"] = "sparse_rs"
    alpha: UnitFraction = 0.8
    """The fraction of a step's pixels that is redrawn, before the schedule divides it."""


class ReductionSettings(AttackSettings):
    success_ratio: Annotated[tuple[UnitFraction, ...], Field(min_length=1), one_or_more(UnitFraction)] = (0.3,)
    """The fraction of labels that must stay flipped. A list is a sweep, whose runs share the queries."""
    adapt: bool = True
    """Start near the budget, and lower the ratio as needed to end on it. False keeps the published rule."""


class PointwiseSettings(ReductionSettings):
    name: Literal["pointwise"] = "pointwise"


class SparseEvoSettings(ReductionSettings):
    name: Literal["sparse_evo"] = "sparse_evo"


class Pgd0Settings(AttackSettings):
    name: Literal["pgd0"] = "pgd0"
    iterations: PositiveInt = 200
    """Gradient steps before each restart."""
    step: PositiveFloat = 12
    """The mean change of a value in one step, in levels."""


class SpgdSettings(AttackSettings):
    name: Literal["spgd"] = "spgd"
    projected: bool = True
    """Move the colors of the selected pixels only."""
    loss: Literal["balanced", "cross_entropy"] = "balanced"
    """`cross_entropy` is the published loss. `balanced` weights classes equally, as mIoU does."""


class CloakSettings(AttackSettings):
    name: Literal["cloak"] = "cloak"
    classes: Annotated[tuple[Name, ...], one_or_more(Name)] = ()
    """Classes to hide, beside those with a `max_cloaked` rule. Defaults to the critical classes."""
    region: Literal["image", "class"] = "image"
    """Where the noise may go."""

    def select_target_classes(self, critical_classes: Sequence[str], rule_classes: Sequence[str]) -> Sequence[str]:
        return [*(self.classes or critical_classes), *rule_classes]

    def plan_queries(self, budget: Threat, class_count: int) -> int:
        if not class_count:
            raise ValueError("cloak has no class to hide. Give it `classes`.")
        min_queries = 1 + class_count * sum(map(count_cloak_iterations, cast(LinfThreat, budget).epsilon))
        if budget.queries and budget.queries < min_queries:
            raise ValueError(f"cloak needs {min_queries} queries, not {budget.queries}. Raise or remove queries.")
        return budget.queries or min_queries


def count_cloak_iterations(epsilon: int) -> int:
    """The usual count for steps of one level."""
    return math.ceil(min(epsilon + 4, 1.25 * epsilon))


class CorruptSettings(AttackSettings):
    name: Literal["corrupt"] = "corrupt"
    corruption: CorruptionName

    @property
    def is_persistent(self) -> bool:
        return self.corruption in PERSISTENT_NAMES

    def plan_queries(self, budget: Threat, class_count: int) -> int:
        return 1


class TransferSettings(AttackSettings):
    """Created by `--transfer-from`, never written in a policy."""

    name: str = TRANSFER_KEY
    directory: str = Field(exclude=True)  # contains the other runs' staged perturbations
    sha256: str  # of those perturbations

"""An attack with everything resolved that its runner needs. `segguard.planning` creates these from a policy."""

from dataclasses import dataclass

from segguard.attacks.registry import Attack
from segguard.attacks.settings import AttackSettings
from segguard.threats import Threat


@dataclass(frozen=True)
class PlannedAttack:
    """One run of an attack in one scenario."""

    scenario: str
    attack: Attack
    settings: AttackSettings
    budget: Threat
    queries: int  # for each image, the clean one included; or those of a whole universal fit
    score_at: tuple[int, ...] = ()
    target_classes: tuple[int, ...] = ()
    background: int | None = None
    seed: int = 0
    object_classes: tuple[int, ...] = ()  # those whose objects it attacks, if the attack targets objects
    seed_key: str | None = None  # replaces `settings.key` in the seed, for a run whose label depends on other rules
    objective_classes: tuple[int, ...] = ()  # a universal fit's objective has only these; empty for the mIoU

    @property
    def cohort(self) -> bool:
        """Whether all images must be attacked together."""
        return getattr(self.settings, "cohort", False)

    def __str__(self) -> str:
        return f"Attack '{self.settings.key}' of scenario '{self.scenario}'"

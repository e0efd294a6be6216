"""Every attack, with its declared traits. Searches are named, not imported, so a policy is checked without torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, Literal

from segguard import corruptions
from segguard.attacks.settings import (
    AttackSettings,
    AutoSettings,
    CloakSettings,
    CorruptSettings,
    FabricateSettings,
    HideSettings,
    NoiseSettings,
    Pgd0Settings,
    PixleSettings,
    PointwiseSettings,
    RfparSettings,
    SegparSettings,
    SparseEvoSettings,
    SparseRsSettings,
    SpgdSettings,
    TransferSettings,
    WeaveSettings,
)
from segguard.config.base import create_key_error
from segguard.errors import format_suggestion

ENTRY_POINT_GROUP = "segguard.attacks"
Access = Literal["labels", "gradients"]
GRADIENT_COST = 3  # the time of a gradient, in forward passes


@dataclass(frozen=True)
class Attack:
    """One search against one threat. A `segguard.attacks` entry point names one, or a list of them."""

    search: Callable[..., Any] | str  # the generator, or the module of this package that has it as `search`
    settings: type[AttackSettings] = AttackSettings
    access: Access = "labels"
    version: int = 1  # raise it whenever results change, so that stored ones are not reused
    threat: str = "sparse"
    is_search: bool = True  # false for a control, which changes the image without querying the model
    focuses: bool = False  # reads `Task.focus`
    targets_objects: bool = False  # reads `Task.objects`
    targets_false_positives: bool = False  # its objective is a count of regions, so it bounds no IoU
    is_resumable: bool = False  # resumes from `Task.state`, so it gets short rounds first
    shares_state: bool = False  # reads `Task.peer_states`
    batched: bool = False  # `search(tasks, path, settings)` attacks images of one size, and yields the tasks queried

    @property
    def query_cost(self) -> int:
        """The time of one query, in forward passes."""
        return GRADIENT_COST if self.access == "gradients" else 1

    def load_search(self) -> Callable[..., Any]:
        if not isinstance(self.search, str):
            return self.search
        module, _, function = self.search.partition(":")
        return resolve_name(f"segguard.attacks.{module}:{function or 'search'}")


_white_box = partial(Attack, access="gradients", batched=True)
_WEAVE = Attack("decision_based.weave", WeaveSettings, version=4, focuses=True, is_resumable=True, shares_state=True)

# A name's first search that matches the threat and the access is used. Among equal costs, earlier names run first.
ATTACKS: dict[str, Sequence[Attack]] = {
    "noise": [
        Attack("noise", NoiseSettings, is_search=False),
        Attack("noise:sample_linf_noise", NoiseSettings, threat="linf", is_search=False),
        Attack("noise:sample_patch", NoiseSettings, threat="patch", is_search=False),
    ],
    "corrupt": [Attack("corrupt", CorruptSettings, "labels", corruptions.VERSION, "corruption", is_search=False)],
    "auto": [
        _white_box("white_box.l0", AutoSettings, version=10, focuses=True, is_resumable=True),
        _WEAVE,
        _white_box("white_box.linf", AutoSettings, version=6, threat="linf", focuses=True),
        Attack("decision_based.linf", AutoSettings, threat="linf", focuses=True),
        _white_box("white_box.patch", AutoSettings, version=4, threat="patch", focuses=True),
        Attack("decision_based.patch", AutoSettings, threat="patch", focuses=True),
    ],
    "weave": [_WEAVE],
    "hide": [
        _white_box("white_box.hide", HideSettings, version=8, targets_objects=True),
        Attack("decision_based.hide", HideSettings, version=2, targets_objects=True),
        _white_box("white_box.patch:hide_objects", HideSettings, version=4, threat="patch", targets_objects=True),
        Attack("decision_based.patch:hide_objects", HideSettings, version=2, threat="patch",
               targets_objects=True),
    ],
    "fabricate": [
        declare(module, FabricateSettings, version=version, threat=threat, focuses=True, targets_false_positives=True)
        for threat in ("sparse", "linf", "patch")
        for declare, module, version in (
            (_white_box, "white_box.fabricate", 5),
            (Attack, "decision_based.fabricate", 1),
        )
    ],
    "spgd": [_white_box("reference.spgd", SpgdSettings, version=4)],
    "segpar": [Attack("reference.segpar", SegparSettings, version=2)],
    "pgd0": [_white_box("reference.pgd0", Pgd0Settings, version=4)],
    "sparse_rs": [Attack("reference.sparse_rs", SparseRsSettings, version=2)],
    "sparse_evo": [Attack("reference.sparse_evo", SparseEvoSettings, version=2)],
    "pointwise": [Attack("reference.pointwise", PointwiseSettings, version=2)],
    "rfpar": [Attack("reference.rfpar", RfparSettings, version=2)],
    "pixle": [Attack("reference.pixle", PixleSettings, version=2)],
    "cloak": [_white_box("reference.cloak", CloakSettings, version=4, threat="linf", focuses=True)],
}  # fmt: skip

_UNIVERSAL_THREATS = ("sparse", "linf", "patch")
# For a budget with `universal: true`. The engine calls these with the training images alone.
UNIVERSAL_ATTACKS: dict[str, Sequence[Attack]] = {
    "noise": [
        Attack("white_box.universal:sample_pattern", NoiseSettings, threat=threat, is_search=False, batched=True)
        for threat in _UNIVERSAL_THREATS
    ],
    "auto": [
        _white_box("white_box.universal", AutoSettings, version=4, threat=threat, focuses=True)
        for threat in _UNIVERSAL_THREATS
    ],
    "hide": [
        _white_box("white_box.universal", HideSettings, version=4, threat=threat, focuses=True, targets_objects=True)
        for threat in _UNIVERSAL_THREATS
    ],
}

TRANSFER = Attack("transfer", TransferSettings, is_search=False)  # for any threat; a policy cannot list it


def get_searches(name: str) -> Sequence[Attack]:
    """Return the built-in searches of that name, else those of an installed plugin."""
    if name in ATTACKS:
        return ATTACKS[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise create_key_error(
            "name", f"unknown attack '{name}'. {format_suggestion(name, [*ATTACKS, *plugins.names])}"
        )
    try:
        plugin = plugins[name].load()
    except Exception as error:
        message = f"the attack '{name}' ({plugins[name].value}) does not import: {error}. Reinstall it."
        raise create_key_error("name", message) from error
    return [plugin] if isinstance(plugin, Attack) else plugin


def find_attack(name: str, threat: str, access: Access = "gradients", universal: bool = False) -> Attack | None:
    """Return the strongest search of that name for the threat that needs no more than `access`."""
    searches = UNIVERSAL_ATTACKS.get(name, ()) if universal else get_searches(name)
    candidates = (attack for attack in searches if attack.threat == threat)
    return next((attack for attack in candidates if attack.access in ("labels", access)), None)


def parse_attack(entry: Any) -> AttackSettings:
    """Validate one entry of `attacks`: a name, or a mapping with a name and settings."""
    if isinstance(entry, AttackSettings):
        return entry
    values = entry if isinstance(entry, dict) else {"name": entry}
    if not isinstance(name := values.get("name"), str):
        raise ValueError("an attack is a name, or a mapping such as {name: segpar, reward: standard}.")
    name = name.lower() if name.lower() in ATTACKS else name
    return get_searches(name)[0].settings.model_validate({**values, "name": name})

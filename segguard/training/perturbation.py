"""Perturbing training images within each scenario's threat, with the attacks that checks use."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import singledispatch
from itertools import count, cycle
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.registry import find_attack, parse_attack
from segguard.attacks.run import create_task
from segguard.attacks.runner import attack_batch
from segguard.attacks.sample import Sample, make_sample
from segguard.errors import InputError
from segguard.models.base import Model
from segguard.models.inference.fast_path import FastPath, InferenceMode
from segguard.models.inference.pipeline import Size, get_size
from segguard.planning import plan_attacks
from segguard.policy import Policy, Scenario
from segguard.policy.rules import Thresholds
from segguard.threats import Threat
from segguard.threats.linf import LinfThreat
from segguard.threats.patch import PatchThreat
from segguard.threats.sparse import SparseThreat
from segguard.training.minibatch_replay import ascend_training_loss, supports_ascent

Treatment = Literal["search", "noise", "clean"]
type TreatedSamples = dict[Treatment, dict[int, Sample]]  # by index in the batch
DEFAULT_MIX: tuple[Treatment, ...] = ("search", "noise", "clean")
LOCAL_MIX: tuple[Treatment, ...] = ("search", "noise")  # for a threat that leaves most pixels clean anyway
UNOPTIMIZED_MODE = InferenceMode("live")  # every optimizer step would outdate an optimized copy of the model
MIN_SPARSITY = 0.002  # fewer changed pixels give too weak a training signal
MAX_SCALED_SPARSITY = 0.1  # no sparsity is scaled beyond it, since the perturbation would occlude the image
MAX_SCALED_EPSILON = 6  # in levels; beyond about 8, short searches teach a network to mask its gradients
MAX_PATCH_FRACTION = 0.25  # of a crop; beyond it, the network could only guess what lies under the patch


class BudgetFactors(NamedTuple):
    """Multiply a scenario's budget, since training searches far less than a check."""

    sparsity: float
    epsilon: int


SINGLE_STEP_FACTORS = BudgetFactors(sparsity=4, epsilon=1)
REPLAY_FACTORS = BudgetFactors(sparsity=3, epsilon=2)


class Recipe(NamedTuple):
    """The settings of the training that depend on the threat."""

    mix: Sequence[Treatment] = DEFAULT_MIX
    replay_count: int = 6  # the training steps on each batch
    replays_per_clean_step: int | None = None  # a clean step is a further one, on a new batch
    feature_weight: float = 6  # of feature distillation in the loss
    last_layer_rate: float = 1  # a factor on its learning rate

    @property
    def step_count(self) -> int:
        """Of one batch's replays and the clean steps between them."""
        clean_step_count = self.replay_count // self.replays_per_clean_step if self.replays_per_clean_step else 0
        return self.replay_count + clean_step_count


L0_RECIPE = Recipe(LOCAL_MIX, replay_count=12)  # a new pixel alone takes up to five steps to reach its color
# Without other threats' batches, so many replays leave too few distinct crops to preserve the clean mIoU.
L0_ONLY_RECIPE = L0_RECIPE._replace(replays_per_clean_step=3, feature_weight=14, last_layer_rate=0)


def choose_recipe(threat: Threat, has_input_filter: bool, has_other_threats: bool) -> Recipe:
    match threat:
        case SparseThreat() if not has_input_filter:  # more replays gain nothing behind a filter
            return L0_RECIPE if has_other_threats else L0_ONLY_RECIPE
        case SparseThreat():
            return Recipe(LOCAL_MIX)
        case PatchThreat():  # the teacher's features under a patch cannot be recovered
            return Recipe(LOCAL_MIX, feature_weight=0)
    return Recipe()


class BatchPerturber:
    """Assigns each batch to the next scenario, and each image to the next treatment of `mix`."""

    def __init__(
        self,
        policy: Policy,
        model: Model,
        seed: Sequence[int],
        budget_factors: BudgetFactors,
        queries: int = 1,
        mix: Sequence[Treatment] | None = None,
        file_size: Size | None = None,
    ) -> None:
        """Without a `mix`, each scenario gets its own. `file_size` is that of the files, if batches contain crops."""
        self._model, self._budget_factors, self._file_size = model, budget_factors, file_size
        self._attacks = plan_training_attacks(policy, model, queries)
        self._scenario_names = cycle(self._attacks)
        self._treatments = {name: cycle(mix or scenario.recipe.mix) for name, scenario in self._attacks.items()}
        self._critical_indices = policy.get_critical_indices(model.classes)
        self._rng = np.random.default_rng(seed)

    @property
    def last_layer_rate(self) -> float:
        """One for all scenarios, since they share an optimizer."""
        return max(scenario.recipe.last_layer_rate for scenario in self._attacks.values())

    def prioritize_scenarios(self, names: Container[str]) -> None:
        """Give these scenarios twice as many batches as the others, which must not degrade."""
        self._scenario_names = cycle([*self._attacks, *(name for name in self._attacks if name in names)])

    def perturb_batch(self, images: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
        """Take H×W×C values, each with H×W classes that are negative where ignored. Sizes may differ."""
        return self._run_attacks(*self._assign_treatments(images, targets), images)

    def start_replays(
        self, images: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> tuple[Iterator[list[Tensor]], Recipe]:
        """Return each replay's perturbed images, and their scenario's recipe. Backpropagate before the next replay.

        With gradients, "noise" counts as "search", since a search then costs nothing.
        """
        scenario, samples = self._assign_treatments(images, targets)
        if not all(map(supports_ascent, scenario.searches)):
            return (self._run_attacks(scenario, samples, images) for _ in count()), scenario.recipe
        planned = self._draw_attack(scenario.searches, get_size(images[0]))
        tasks = {
            index: create_task(planned, sample, self._model)
            for index, sample in (samples["search"] | samples["noise"]).items()
            if planned.budget.allows_changes(sample.frame)
        }
        return ascend_training_loss(images, tasks, scenario.recipe.replay_count), scenario.recipe

    def _assign_treatments(
        self, images: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> tuple[ScenarioAttacks, TreatedSamples]:
        name = next(self._scenario_names)
        samples: TreatedSamples = {"search": {}, "noise": {}}
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            if (treatment := next(self._treatments[name])) != "clean":
                samples[treatment][index] = self._create_sample(index, image, target)
        return self._attacks[name], samples

    def _run_attacks(
        self, scenario: ScenarioAttacks, samples: TreatedSamples, images: Sequence[Tensor]
    ) -> list[Tensor]:
        path, perturbed = FastPath(self._model, UNOPTIMIZED_MODE, images[0]), list(images)
        for treated, attacks in ((samples["search"], scenario.searches), (samples["noise"], scenario.random_attacks)):
            planned = self._draw_attack(attacks, get_size(images[0]))
            results = attack_batch(planned, list(treated.values()), self._model, path)
            for index, image in zip(treated, results, strict=True):
                perturbed[index] = image
        return perturbed

    def _draw_attack(self, attacks: Sequence[PlannedAttack], crop_size: Size) -> PlannedAttack:
        planned = attacks[int(self._rng.integers(len(attacks)))]
        image_pixels, crop_pixels = math.prod(self._file_size or crop_size), math.prod(crop_size)
        budget = scale_budget(planned.budget, self._budget_factors, image_pixels, crop_pixels)
        return replace(planned, budget=budget, seed=int(self._rng.integers(1 << 62)))

    def _create_sample(self, index: int, image: Tensor, target: Tensor) -> Sample:
        """The target replaces the clean prediction, which saves a forward pass."""
        num_classes = len(self._model.classes)
        return make_sample(
            str(index),
            image,
            target.clamp_min(0),
            target,
            num_classes,
            self._critical_indices,
            pixel_format=self._model.pixel_format,
        )


class ScenarioAttacks:
    """One scenario's attacks, limited to a few queries."""

    def __init__(self, attacks: Sequence[PlannedAttack], queries: int, recipe: Recipe) -> None:
        self.attacks = attacks = [replace(planned, queries=1 + queries) for planned in attacks]
        self.searches = [planned for planned in attacks if planned.attack.is_search] or attacks
        self.random_attacks = [planned for planned in attacks if not planned.attack.is_search] or attacks
        self.recipe = recipe


def plan_training_attacks(policy: Policy, model: Model, queries: int) -> dict[str, ScenarioAttacks]:
    """Plan each scenario whose budget is not zero. Training uses gradients whatever the scenario's `access`."""
    scenarios = {
        name: _to_white_box(scenario) for name, scenario in policy.scenarios.items() if not scenario.budget.is_zero
    }
    if not scenarios:
        raise InputError(f"Policy '{policy.name}': every budget is zero, so there is no threat to train against.")
    for scenario in scenarios.values():
        scenario.budget.validate_pixel_format(model.pixel_format)
    attacks = plan_attacks(policy.model_copy(update={"scenarios": scenarios}), model)
    threat_kinds = {scenario.budget.kind for scenario in scenarios.values()}
    return {
        name: ScenarioAttacks(
            [planned for planned in attacks if planned.scenario == name],
            queries,
            choose_recipe(scenario.budget, model.filter_threshold is not None, len(threat_kinds) > 1),
        )
        for name, scenario in scenarios.items()
    }


def _to_white_box(scenario: Scenario) -> Scenario:
    """Use `auto` and `noise` where the threat has them, else the scenario's own attacks."""
    budget = scenario.to_per_image().budget
    if not find_attack("auto", budget.kind):
        return scenario
    attacks = tuple(parse_attack(name) for name in ("auto", "noise") if find_attack(name, budget.kind))
    budget = budget.model_copy(update={"queries": 1})  # `cloak` alone needs none; `ScenarioAttacks` sets the count
    no_rules = Thresholds()  # rules would add their own attacks to the suite
    return scenario.model_copy(update={"budget": budget, "attacks": attacks, "access": None, "thresholds": no_rules})


@singledispatch
def scale_budget(threat: Threat, factors: BudgetFactors, image_pixels: int, crop_pixels: int) -> Threat:
    """Return the budget to train against on a crop, which is not always the one that the gate tests."""
    return threat


@scale_budget.register
def _scale_sparse_budget(threat: SparseThreat, factors: BudgetFactors, image_pixels: int, crop_pixels: int) -> Threat:
    sparsity = threat.sparsity if threat.pixels is None else min(threat.pixels / image_pixels, 1)
    fractions = {"sparsity": sparsity, "class_sparsity": threat.class_sparsity}
    scaled = {
        key: max(fraction, MIN_SPARSITY, min(factors.sparsity * fraction, MAX_SCALED_SPARSITY))
        for key, fraction in fractions.items()
        if fraction
    }
    return threat.model_copy(update={"pixels": None, **scaled})


@scale_budget.register
def _scale_linf_budget(threat: LinfThreat, factors: BudgetFactors, image_pixels: int, crop_pixels: int) -> Threat:
    epsilon = max(threat.epsilon)
    return threat.model_copy(update={"epsilon": (max(epsilon, min(factors.epsilon * epsilon, MAX_SCALED_EPSILON)),)})


@scale_budget.register
def _scale_patch_budget(threat: PatchThreat, factors: BudgetFactors, image_pixels: int, crop_pixels: int) -> Threat:
    """Keep the patch's side in pixels."""
    fraction = min(threat.patch * image_pixels / crop_pixels, MAX_PATCH_FRACTION)
    return threat.model_copy(update={"patch": max(fraction, threat.patch)})

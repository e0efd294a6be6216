"""`auto` against an L0 budget: gradient ascent on the mIoU, and then on each target class."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from segguard.attacks.base import MIOU, Task
from segguard.attacks.decision_based import weave
from segguard.attacks.occlusion import can_occlude
from segguard.attacks.settings import AttackSettings, WeaveSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch, stack_padded
from segguard.attacks.white_box.fallback import FALLBACK_FRACTION, MIN_FALLBACK_STEPS, run_with_fallback
from segguard.attacks.white_box.loop import GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import IouLoss
from segguard.attacks.white_box.objectives import (
    MIN_STAGE_STEPS,
    attack_target_classes,
    count_class_steps,
    extend_miou_stage,
)
from segguard.attacks.white_box.occlusion import Occluder
from segguard.attacks.white_box.sparse import SparsePerturbation, Style
from segguard.attacks.white_box.styles import (
    DETECTION_STEPS,
    MAX_TRIAL_STEPS,
    StyleSelector,
    detect_input_filters,
    draw_initial_styles,
)
from segguard.models.inference.fast_path import FastPath

OCCLUSION_FRACTION = 0.15  # of the steps on the mIoU
TRIVIAL_DROP = 5  # times the fraction of the pixels that may change, since they can be spent on small classes


def search(tasks: Sequence[Task], path: FastPath, _settings: AttackSettings) -> BatchSearch:
    return L0Search(ImageBatch(tasks), path).run()


def _count_fallback_steps(step_count: int) -> int:
    """A short search gives up to half of its steps, so that the fallback has enough to run."""
    return max(int(FALLBACK_FRACTION * step_count), min(MIN_FALLBACK_STEPS, step_count // 2))


class L0Search:
    """One round on one batch. At a suspension point, each task's `state` gets its row of the search's state."""

    def __init__(self, batch: ImageBatch, path: FastPath) -> None:
        self._batch = batch
        self._perturbation = SparsePerturbation(batch)
        self._loss = IouLoss(batch, steepens_tail=batch.view.filter_threshold is not None)
        self._loop = GradientLoop(batch, path, self._perturbation, self._loss)
        self._tracker = self._loop.track_results(batch.target_classes)
        self._clean_scores = torch.zeros_like(self._tracker.scores)
        self._baselines: dict[int, float] = {}  # the scores of the filtered rows whose style is not chosen yet

    def run(self) -> BatchSearch:
        loop, loss, task = self._loop, self._loss, self._batch.tasks[0]
        is_last_round = task.round_queries == task.queries
        class_steps = count_class_steps(self._batch, task.previous_queries + task.queries)
        miou_steps = task.queries - class_steps  # in this round and all later ones
        round_steps = miou_steps if is_last_round else task.round_queries
        loop.schedule = StageSchedule(self._batch, task.previous_queries + miou_steps - 1)
        initial_steps = yield from self._resume() if task.previous_queries else self._initialize(round_steps)
        miou_steps, round_steps = miou_steps - initial_steps, round_steps - initial_steps

        fallback_steps = _count_fallback_steps(round_steps) if is_last_round else 0
        occlusion_steps = int(OCCLUSION_FRACTION * round_steps) if is_last_round and can_occlude(task) else 0
        ascent_steps = round_steps - fallback_steps - occlusion_steps
        selector = StyleSelector(self._perturbation, {}, 0)
        if is_last_round or round_steps >= 2 * MAX_TRIAL_STEPS:
            trial_steps = min(round_steps // 2, ascent_steps)
            selector, self._baselines = StyleSelector(self._perturbation, self._baselines, trial_steps), {}
        extend_miou_stage(loop, loss, miou_steps, class_steps)
        yield from selector.run(loop, loss.compute_soft_scores, ascent_steps)
        if is_last_round:
            yield from self._finish(fallback_steps, occlusion_steps, class_steps)
        else:
            self._save_state()
        loop.require_gradients()

    def _initialize(self, max_steps: int) -> Generator[Sequence[Task], None, int]:
        """Start along the clean gradient, and test for input filters. Return the number of steps taken."""
        loop, perturbation = self._loop, self._perturbation
        clean = loop.query(self._batch.inputs)
        self._clean_scores.copy_(clean.scores)
        draw_initial_styles(perturbation)
        perturbation.initialize(clean.gradient)
        self._tracker.set_initial(perturbation.parameters)
        yield self._batch.tasks
        if max_steps <= 1 + DETECTION_STEPS:
            return 1
        self._baselines = yield from detect_input_filters(loop, perturbation, clean, self._loss.compute_soft_scores)
        return 1 + DETECTION_STEPS

    def _resume(self) -> Generator[Sequence[Task], None, int]:
        self._load_state()
        yield from self._loop.run(1)  # any style trials need a gradient, and none is stored
        return 1

    def _finish(self, fallback_steps: int, occlusion_steps: int, class_steps: int) -> BatchSearch:
        """Only a row with a small IoU drop gets the fallback or an occlusion. Any other continues its search."""
        batch, loop, perturbation = self._batch, self._loop, self._perturbation
        extend_miou_stage(loop, self._loss, fallback_steps + occlusion_steps, class_steps)
        fallback = partial(weave.search, settings=WeaveSettings())
        trivial_drops = TRIVIAL_DROP * batch.to_device(perturbation.limits / batch.clean_predictions.shape[1]).float()
        yield from run_with_fallback(loop, fallback_steps, fallback, self._clean_scores[:, MIOU], trivial_drops)
        occluder = Occluder(loop, self._loss, perturbation, self._clean_scores)
        if occlusion_steps >= MIN_STAGE_STEPS:
            occluder.start_stages(dict.fromkeys(range(len(batch)), MIOU))
        yield from loop.run(occlusion_steps)
        yield from attack_target_classes(loop, self._loss, class_steps, occluder.start_stages)

    def _get_batched_state(self) -> dict[str, Tensor]:
        """Return the state whose shape does not depend on the batch's other rows."""
        class_margins, mean_margin = self._loss.clean_statistics
        return {
            "clean_class_margins": class_margins,
            "clean_mean_margin": mean_margin,
            "min_intersections": self._loss.min_intersections,
            "clean_scores": self._clean_scores,
            "best_scores": self._tracker.scores,
            "stage_position": self._loop.schedule.positions,
        }

    def _save_state(self) -> None:
        perturbation = self._perturbation
        for row, task in enumerate(self._batch.tasks):
            task.state = {name: values[row] for name, values in self._get_batched_state().items()}
            style = perturbation.styles[row]
            task.state["style"] = torch.tensor([*style.block_shape, style.amplitude])
            for index, (current, best) in enumerate(self._zip_parameters()):
                padded = torch.cat([current[row, None], best[row]])
                task.state[f"parameters.{index}"] = padded[..., : perturbation.slot_counts[row]]
            if row in self._baselines:
                task.state["baseline"] = torch.tensor(self._baselines[row])

    def _load_state(self) -> None:
        perturbation, states = self._perturbation, [task.state for task in self._batch.tasks]
        class_margins = torch.empty_like(self._loss.min_intersections)
        self._loss.clean_statistics = class_margins, torch.empty_like(class_margins[:, :1])
        for name, values in self._get_batched_state().items():
            values.copy_(torch.stack([state[name] for state in states]))
        for index, (current, best) in enumerate(self._zip_parameters()):
            stored = stack_padded([state[f"parameters.{index}"] for state in states], current.shape[-1])
            current.copy_(stored[:, 0])
            best.copy_(stored[:, 1:])
        for row, (height, width, amplitude) in enumerate(torch.stack([state["style"] for state in states]).tolist()):
            perturbation.set_style(row, Style((height, width), amplitude))
        self._baselines = {row: float(state["baseline"]) for row, state in enumerate(states) if "baseline" in state}

    def _zip_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._perturbation.parameters, self._tracker.parameters, strict=True)

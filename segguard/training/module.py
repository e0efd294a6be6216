"""The Lightning module of `segguard harden`: adversarial training steps, and validation against the policy's rules."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from segguard.data import SampleInfo, SegmentationDataset
from segguard.errors import InputError
from segguard.policy import Policy
from segguard.training.datamodule import Crop, CropBatchDataset, TrainingData, load_to_device
from segguard.training.minibatch_replay import replay_batches
from segguard.training.optimization import Student, Targets, compute_learning_rate_factor
from segguard.training.perturbation import REPLAY_FACTORS, BatchPerturber, Recipe
from segguard.training.soap import Soap
from segguard.training.validation import (
    REQUIRED_MARGIN,
    ImageCounts,
    ValidationResult,
    Validator,
    plan_confirmation_suites,
    plan_validation_suites,
    summarize_counts,
    validate_gradient,
)

GPU_LOADER_WORKERS = 4  # on a CPU, loader processes would take the cores from the training
VALIDATION_TIME_FRACTION = 0.015  # of --minutes, for each validation
SELECTION_METRIC = "selection_score"
MIN_CONFIRMATION_SAMPLES, MAX_VALIDATION_SAMPLES = 6, 16  # on each rank
PROGRESS_WEIGHT = 0.1  # in the selection score: later weights win, unless they are worse by more than the noise
MAX_SCORE = 1000  # of weights that pass every rule, which end the training
RESULTS_KEY = "validation_results"  # in a checkpoint

type TrainingSteps = Iterator[tuple[Sequence[Tensor], Targets]]  # the crops and targets of each step on one batch


@dataclass(frozen=True)
class TrainingDuration:
    """A training ends at whichever limit it reaches first."""

    minutes: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.minutes, self.steps) if limit is not None]
        if not limits or not all(0 < limit < math.inf for limit in limits):
            raise InputError("The training needs a duration: give --minutes or --steps, above zero.")

    @property
    def seconds(self) -> float:
        return 60 * self.minutes if self.minutes else math.inf


@dataclass(frozen=True)
class TrainingConfig:
    """All that a rank needs. It is pickled for spawned processes."""

    policy: Policy
    data: TrainingData
    load_model: Callable[[], Any]
    duration: TrainingDuration
    batch_size: int
    clean_slack: float  # the clean mIoU that the training may cost; negative if the input filter exceeds the limit
    gate_dataset: SegmentationDataset  # only attacked, to confirm an early stop
    gate_miou: float  # the original's clean mIoU on the gate's data
    filter_threshold: float | None = None  # of the input filter behind which the network is trained


class HardeningModule(pl.LightningModule):
    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self._config = config
        self.progress = 0.0  # the completed fraction of the training
        self.results: list[ValidationResult] = []  # the first is the original model's
        self._min_margin = REQUIRED_MARGIN  # in a validation, for the policy's own attacks to be run

    def setup(self, stage: str) -> None:
        config, strategy = self._config, self.trainer.strategy
        policy, data, device = config.policy, config.data, strategy.root_device
        self._teacher = config.load_model()
        self._teacher.set_pixel_format(data.dataset.pixel_format)
        self._teacher.set_input_filter(strategy.broadcast(config.filter_threshold))
        self._teacher.to(device)
        validate_gradient(self._teacher, data, device, warns=self.trainer.is_global_zero)
        self._student = Student(self._teacher, data.median_image_size, device, data.dataset.class_pixel_counts)
        self.network = self._student.network
        seed = [policy.seed, self.global_rank]
        self._batches = CropBatchDataset(data, self._student.crop_config, config.batch_size, seed)
        self._rng = np.random.default_rng(seed)
        self._perturber = BatchPerturber(
            policy, self._student.crop_model, seed, REPLAY_FACTORS, file_size=data.median_image_size
        )
        self._validator = Validator(policy, self._student.model, data.dataset, device)
        self._samples = self._select_rank_samples(data.validation_samples, MAX_VALIDATION_SAMPLES)
        self._sample_count = len(self._samples)  # lowered by the first validation, to fit its time limit

    def _select_rank_samples(self, samples: Sequence[SampleInfo], max_count: int) -> Sequence[SampleInfo]:
        """Space them evenly. DDP needs a validation step on every rank, so ranks share one if there are too few."""
        samples = samples[self.global_rank % len(samples) :: self.trainer.world_size]
        return samples[:: max(len(samples) // max_count, 1)][:max_count]

    def get_progress(self) -> tuple[float, str]:
        return self.progress, f"Training; validation at step {self.results[-1].step}: {self.results[-1]}"

    def configure_optimizers(self) -> Any:
        strategy = self.trainer.strategy
        crops = [torch.tensor(crop.image, device=strategy.root_device) for crop in next(iter(self._batches))]
        groups = self._student.create_parameter_groups(crops, self._perturber.last_layer_rate)
        for group, learning_rate in zip(groups, strategy.broadcast([group["lr"] for group in groups]), strict=True):
            group["lr"] = learning_rate  # each rank has measured other crops
        optimizer = Soap(groups)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_learning_rate_factor(self.progress, step)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self) -> Iterator[TrainingSteps]:
        worker_count = GPU_LOADER_WORKERS if self.on_gpu else 0
        loader = DataLoader(self._batches, batch_size=None, collate_fn=list, num_workers=worker_count)
        self._loaded_batches = map(self._load_batch, loader)
        return replay_batches(starmap(self._start_steps, self._loaded_batches), self._rng)

    def _load_batch(self, crops: list[Crop]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        images, labels = zip(*(load_to_device(*crop, self._teacher, self.device) for crop in crops), strict=True)
        return images, labels

    def _start_steps(self, images: Sequence[Tensor], labels: Sequence[Tensor]) -> tuple[TrainingSteps, int]:
        """Return the steps that this batch starts, and their count."""
        replays, recipe = self._perturber.start_replays(images, labels)
        targets = self._student.create_targets(images, labels, recipe.feature_weight)
        return self._generate_steps(replays, targets, recipe), recipe.step_count

    def _generate_steps(self, replays: Iterator[list[Tensor]], targets: Targets, recipe: Recipe) -> TrainingSteps:
        """Yield the replays, and between them the recipe's clean steps."""
        for replay_count, crops in enumerate(replays, start=1):
            yield crops, targets
            if recipe.replays_per_clean_step and replay_count % recipe.replays_per_clean_step == 0:
                images, labels = next(self._loaded_batches)
                yield images, self._student.create_targets(images, labels, recipe.feature_weight)

    def training_step(self, steps: TrainingSteps, _batch_index: int) -> Tensor:
        return self._student.compute_loss(*next(steps))

    def val_dataloader(self) -> range:
        return range(len(self._samples))

    def on_validation_epoch_start(self) -> None:
        self._validator.begin_validation(plan_validation_suites(self._config.policy, self._student.model))
        self._image_counts: list[dict[str, ImageCounts]] = []
        self._validation_start = time.monotonic()

    def validation_step(self, index: int, _batch_index: int) -> None:
        if index >= self._sample_count:
            return
        self._image_counts.append(self._validator.attack_sample(self._samples[index]))
        seconds_per_image = (time.monotonic() - self._validation_start) / (index + 1)
        exceeds_time = (index + 2) * seconds_per_image > VALIDATION_TIME_FRACTION * self._config.duration.seconds
        if self.trainer.sanity_checking and exceeds_time:
            self._sample_count = index + 1

    def on_validation_epoch_end(self) -> None:
        result = self._summarize_counts(self._image_counts)
        if self.results:
            regression = result.compute_regression(self.results[0], self._config.clean_slack)
            score = result.score - regression + PROGRESS_WEIGHT * self.progress
            if not regression and self._confirm_rules(result):
                self.trainer.should_stop, score = True, MAX_SCORE
            self.log(SELECTION_METRIC, score, logger=False)
        self.results.append(result)
        self._perturber.prioritize_scenarios(result.breached_scenarios)
        self._student.prioritize_classes(result.breached_classes)
        if self.logger:  # `self.log` would omit the original's metrics, which come from the sanity check
            metrics = {"held_out/clean_miou": result.clean_miou, "held_out/robust_miou": result.robust_miou}
            self.logger.log_metrics(metrics, step=result.step)

    def _confirm_rules(self, result: ValidationResult) -> bool:
        """Return whether every rule passes by REQUIRED_MARGIN under the policy's own attacks on the gate's images."""
        if self.progress == 1 or result.min_margin < self._min_margin:
            return False
        confirmed_margin = self._run_confirmation().min_margin
        self._min_margin = result.min_margin + REQUIRED_MARGIN - confirmed_margin  # offsets the validation's bias
        return confirmed_margin >= REQUIRED_MARGIN

    def _run_confirmation(self) -> ValidationResult:
        """A model is more robust on the validation images, since the original was usually trained on them."""
        policy, dataset, model = self._config.policy, self._config.gate_dataset, self._student.model
        validator = Validator(policy, model, dataset, self.device)
        validator.begin_validation(plan_confirmation_suites(policy, model))
        samples = self._select_rank_samples(dataset.samples, max(self._sample_count, MIN_CONFIRMATION_SAMPLES))
        return self._summarize_counts([validator.attack_sample(info) for info in samples])

    def _summarize_counts(self, images: list[dict[str, ImageCounts]]) -> ValidationResult:
        """Pool the images of all ranks."""
        ranks = range(self.trainer.world_size)
        images = [image for rank in ranks for image in self.trainer.strategy.broadcast(images, rank)]
        result = summarize_counts(self._config.policy, self._teacher.classes, images, self._config.gate_miou)
        return replace(result, step=self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store only the averaged weights and the results, since a training is never resumed."""
        state_dict = checkpoint["state_dict"]
        checkpoint.clear()
        checkpoint |= {"state_dict": state_dict, RESULTS_KEY: [asdict(result) for result in self.results]}

"""Decoding samples, and dividing each round among the ranks and into batches.

All full-resolution host work is here, so that threads can do it ahead of the search.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from segguard.attacks.sample import Sample, make_frame
from segguard.config.options import Options
from segguard.data.dataset import SampleInfo, SegmentationDataset
from segguard.errors import InputError
from segguard.metrics.objects import ObjectSet, find_objects
from segguard.models.base import Model
from segguard.models.inference.gradients import BackwardMode
from segguard.planning import Round
from segguard.policy import Policy
from segguard.policy.schema import ObjectSettings
from segguard.results.store import ResultStore
from segguard.threats.base import CleanSample
from segguard.utils.process import count_cpus

# Of decoded samples, so that they are not decoded again in every round. A GPU would wait for the decoder.
MAX_CACHE_BYTES = {"cpu": 128 << 20, "cuda": 2 << 30}
CACHE_BYTES_PER_PIXEL = 8  # the image, its annotation, its prediction and its objects
MAX_THREADS = 12
MAX_PENDING_PER_THREAD = 4  # each pending task keeps a label map and a perturbation in memory
CPU = torch.device("cpu")

_cache_lock = threading.Lock()


class BackgroundPool(ThreadPoolExecutor):
    """Threads that decode, render, compress and write while the search runs.

    A task must not use a GPU, because that aborts the main thread's capture of a CUDA graph.
    """

    def __init__(self) -> None:
        thread_count = min(count_cpus(), MAX_THREADS)
        super().__init__(thread_count, thread_name_prefix="segguard")
        self._max_pending = MAX_PENDING_PER_THREAD * thread_count
        self._pending: deque[Future[Any]] = deque()

    def defer_task(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Submit a task, blocking while too many are pending. A later `defer_task` or `flush` raises its error."""
        while self._pending and (self._pending[0].done() or len(self._pending) >= self._max_pending):
            self._wait_for_oldest()
        self._pending.append(self.submit(task, *arguments))
        return self._pending[-1]

    def flush(self) -> None:
        """Wait for all deferred tasks."""
        while self._pending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        self._pending[0].result()  # a failed task stays pending, so a caller that retries gets its error again
        self._pending.popleft()


@dataclass(frozen=True)
class DecodedSample:
    """One sample's arrays on the host, and the device on which its tensors are created."""

    info: SampleInfo
    host_image: np.ndarray
    annotation: np.ndarray | None
    objects: ObjectSet | None  # from the annotation or, without one, from the clean prediction
    prediction: np.ndarray | None = None  # this and `frame` are None until the clean round has predicted it
    frame: CleanSample | None = None
    device: torch.device = CPU

    @property
    def image(self) -> Tensor:
        return torch.from_numpy(self.host_image).to(self.device)

    def to(self, device: torch.device) -> DecodedSample:
        return replace(self, device=device)

    def make_sample(self) -> Sample:
        assert self.prediction is not None and self.frame is not None and self.objects is not None
        prediction = torch.from_numpy(self.prediction).to(self.device)
        if self.annotation is None:
            return Sample(self.image, prediction, prediction, self.frame, self.prediction, self.objects)
        ground_truth = torch.from_numpy(self.annotation).to(self.device)
        return Sample(self.image, ground_truth, prediction, self.frame, self.annotation, self.objects)


@dataclass
class SampleReader:
    """Decodes a dataset's samples, finds their objects, and caches as many as fit in `max_cache_bytes`."""

    dataset: SegmentationDataset
    num_classes: int
    object_classes: list[int]
    settings: ObjectSettings
    protected_classes: list[int]  # that no patch may cover
    max_cache_bytes: int = MAX_CACHE_BYTES["cpu"]
    _cache: dict[str, DecodedSample] = field(default_factory=dict, init=False)
    _cached_bytes: int = field(default=0, init=False)

    def decode(self, info: SampleInfo) -> DecodedSample:
        if info.key in self._cache:
            return self._cache[info.key]
        image, annotation = self.dataset.load_sample(info)
        objects = None
        if annotation is not None:
            objects = self._find_objects(annotation, self.dataset.load_instances(info) if self.object_classes else None)
            if not info.files.instances:  # the ids of shapes are their indices in one image
                members = tuple(member._replace(instance_id=None) for member in objects.members)
                objects = replace(objects, members=members)
        decoded = DecodedSample(info, image, annotation, objects)
        byte_count = image.nbytes + CACHE_BYTES_PER_PIXEL * info.size[0] * info.size[1]
        with _cache_lock:
            if info.key not in self._cache and self._cached_bytes + byte_count <= self.max_cache_bytes:
                self._cache[info.key] = decoded
                self._cached_bytes += byte_count
        return decoded

    def attach_prediction(self, decoded: DecodedSample, prediction: np.ndarray) -> DecodedSample:
        """Add the clean prediction that the sample's stored results refer to, in the cache too."""
        objects = self._find_objects(prediction, None) if decoded.annotation is None else decoded.objects
        frame = make_frame(
            decoded.info.name,
            decoded.host_image,
            prediction,
            decoded.annotation,
            self.num_classes,
            self.protected_classes,
            self.dataset.pixel_format,
        )
        frame = replace(frame, sequence=decoded.info.sequence)
        completed = replace(decoded, objects=objects, prediction=prediction, frame=frame)
        if decoded.info.key in self._cache:
            self._cache[decoded.info.key] = completed.to(CPU)
        return completed

    def _find_objects(self, ground_truth: np.ndarray, instances: np.ndarray | None) -> ObjectSet:
        classes, min_area = tuple(self.object_classes), self.settings.min_area
        members = [member for index in classes for member in find_objects(ground_truth, instances, index, min_area)]
        return ObjectSet(tuple(members), classes, min_area, self.settings.found, self.settings.lost)

    def __getstate__(self) -> dict[str, object]:
        """Omit the cache: a worker process decodes its own samples."""
        return {**vars(self), "_cache": {}, "_cached_bytes": 0}


@dataclass(frozen=True)
class EvaluationContext:
    """Everything that a worker needs except the model. It is pickled for spawned workers and helper processes."""

    policy: Policy
    reader: SampleReader
    store: ResultStore
    rounds: list[Round]
    options: Options
    backward_mode: BackwardMode = "exact"

    def load_prediction(self, decoded: DecodedSample) -> DecodedSample:
        """Attach the stored clean prediction, unless the sample already has it."""
        if decoded.frame is not None:
            return decoded
        prediction = self.store.get_entry(self.rounds[0].key, decoded.info.key).read_prediction()
        return self.reader.attach_prediction(decoded, prediction)


@dataclass
class EvaluationStep:
    """One round on one batch of samples or, without samples, the end of that round."""

    round_index: int
    round: Round
    samples: Sequence[SampleInfo] = ()
    decoded: Sequence[DecodedSample] = ()
    is_delegated: bool = False  # to the helper processes, which decode and batch `samples` themselves
    fits_pattern: bool = False  # it precedes the batches of a universal round, on every rank

    @property
    def ends_round(self) -> bool:
        return not (self.samples or self.fits_pattern)

    @property
    def query_count(self) -> int:
        if self.fits_pattern and self.round.planned:
            return self.round.planned.queries
        return self.round.queries * len(self.samples)


class EvaluationDataModule(pl.LightningDataModule):
    """Provides this rank's steps: the samples of each round that have no stored result."""

    trainer: pl.Trainer

    def __init__(self, context: EvaluationContext) -> None:
        super().__init__()
        self._context = context
        self.steps: list[EvaluationStep] = []

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            self._require_shared_store()

    def test_dataloader(self) -> DataLoader:
        self.steps = [step for index in range(len(self._context.rounds)) for step in self._plan_steps(index)]
        return DataLoader(_StepDataset(self.steps, self._context, self.trainer), batch_size=None)

    def transfer_batch_to_device(
        self, step: EvaluationStep, device: torch.device, dataloader_idx: int
    ) -> EvaluationStep:
        return replace(step, decoded=[decoded.to(device) for decoded in step.decoded])

    def _plan_steps(self, round_index: int) -> list[EvaluationStep]:
        """Shard without padding: Lightning's distributed sampler would repeat some samples."""
        context, trainer = self._context, self.trainer
        module: Any = trainer.lightning_module
        round_ = context.rounds[round_index]
        create_step = partial(EvaluationStep, round_index, round_)
        samples = sorted(context.reader.dataset.samples, key=lambda info: info.size)
        if round_.planned and round_.planned.cohort:
            is_complete = all(context.store.contains(round_.key, info.key) for info in samples)
            steps = [create_step(samples)] if trainer.is_global_zero and not is_complete else []
        else:
            if round_.is_universal:  # the fit stores the results of its own images
                train_names = set(context.reader.dataset.train_images.values())
                samples = [info for info in samples if info.name not in train_names]
            shard = samples[trainer.global_rank :: trainer.world_size]
            pending = [info for info in shard if not context.store.contains(round_.key, info.key)]
            if pending and module.helper_pool and is_delegable(round_):
                steps = [create_step(pending, is_delegated=True)]
            else:
                batches = split_into_batches(
                    pending, round_, module.model, context.options, trainer.strategy.root_device
                )
                steps = [create_step(batch) for batch in batches]
        fit_steps = [create_step(fits_pattern=True)] if round_.is_universal else []
        return [*fit_steps, *steps, create_step()]

    def _require_shared_store(self) -> None:
        """Raise on every rank unless all of them see a file that rank zero creates."""
        strategy, directory = self.trainer.strategy, self._context.store.directory
        marker_name = uuid.uuid4().hex
        if strategy.is_global_zero:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / marker_name).touch()
        is_shared = strategy.reduce_boolean_decision((directory / strategy.broadcast(marker_name)).exists())
        if strategy.is_global_zero:
            (directory / marker_name).unlink()
        if not is_shared:
            raise InputError(f"{directory.parent}: not every rank sees this directory. Put --output on shared storage.")


class _StepDataset(IterableDataset):
    """Yields decoded steps until `trainer.should_stop`, which Lightning's test loop ignores.

    It prefetches in threads. `DataLoader`'s worker processes would each have their own cache, and would read ahead to
    clean predictions that are not stored yet.
    """

    def __init__(self, steps: list[EvaluationStep], context: EvaluationContext, trainer: pl.Trainer) -> None:
        self._steps, self._context, self._trainer = steps, context, trainer

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[EvaluationStep]:
        with BackgroundPool() as pool:
            for step in prefetch_steps(self._steps, self._context, pool):
                if self._trainer.should_stop:
                    return
                yield step


def is_delegable(round_: Round) -> bool:
    """Return whether a round runs one independent generator for each image."""
    planned = round_.planned
    return planned is not None and planned.attack.is_search and not (planned.attack.batched or planned.cohort)


def split_into_batches(
    samples: Sequence[SampleInfo], round_: Round, model: Model, options: Options, device: torch.device
) -> Iterator[Sequence[SampleInfo]]:
    """Split `samples`, which are sorted by size, into batches that fill the device."""
    uses_gradients = round_.planned is not None and round_.planned.attack.access == "gradients"
    compute_batch_size = partial(model.compute_batch_size, device=device, gradients=uses_gradients)
    while samples:
        batch_size = 1 if options.deterministic else options.batch_size
        if batch_size is None:
            image_sizes = {info.size for info in samples[: compute_batch_size(samples[0].size)]}
            batch_size = min(map(compute_batch_size, image_sizes))
        yield samples[:batch_size]
        samples = samples[batch_size:]


def prefetch_steps(
    steps: Sequence[EvaluationStep], context: EvaluationContext, executor: Executor
) -> Iterator[EvaluationStep]:
    """Yield steps with their samples decoded, while those of the next step are being decoded."""

    def decode_sample(has_prediction: bool, info: SampleInfo) -> DecodedSample:
        decoded = context.reader.decode(info)
        return context.load_prediction(decoded) if has_prediction else decoded

    indices = [index for index, step in enumerate(steps) if step.samples and not step.is_delegated]
    next_indices = dict(pairwise(indices))
    decoding = {}

    def start_decoding(index: int, current_step: EvaluationStep) -> None:
        has_prediction = current_step.round.planned is not None  # they are stored when the clean round ends
        decoding[index] = executor.map(partial(decode_sample, has_prediction), steps[index].samples)

    for index, step in enumerate(steps):
        if step.is_delegated:
            yield step
            continue
        if index not in decoding:
            start_decoding(index, step)
        if index in next_indices:
            start_decoding(next_indices[index], step)
        yield replace(step, decoded=list(decoding.pop(index)))

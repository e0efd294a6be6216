"""The engine's entry point: run a plan's rounds on a loaded model, and store their results."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta

import torch
from pytorch_lightning.strategies import Strategy

from segguard.engine.callbacks import CancellationCallback, ConsoleProgressBar, EarlyStopCallback
from segguard.engine.cluster import Cluster
from segguard.engine.datamodule import MAX_CACHE_BYTES, EvaluationContext, EvaluationDataModule
from segguard.engine.helper_processes import start_helper_pool
from segguard.engine.module import EvaluationModule
from segguard.engine.resume import Rescorer, ReuseSummary, verify_stored_results
from segguard.engine.sanity_checks import validate_predictions
from segguard.engine.trainer import create_trainer, isolate_process_state
from segguard.errors import TimeLimitError
from segguard.models.base import Model

COLLECTIVE_TIMEOUT = timedelta(days=1)  # a finished rank waits this long for a slow one; a dead rank fails at once


class RoundRunner:
    """One process's part of an evaluation. Under torchrun or SLURM, every rank has one."""

    def __init__(
        self, context: EvaluationContext, model: Model, load_model: Callable[[], Model], cluster: Cluster, device: str
    ) -> None:
        """`load_model` is pickled for other processes. `device` is the first device of this node."""
        self._context, self._model, self._load_model = context, model, load_model
        self._cluster, self._device = cluster, device
        self.has_started = False  # from then on, the planned rounds contain only results of this model
        self.reuse: ReuseSummary | None = None
        self._unstored_query_count = 0
        self._strategy: Strategy | None = None  # set when the test loop has finished without an error
        context.reader.max_cache_bytes = MAX_CACHE_BYTES[torch.device(device).type]

    def run(self, should_stop: Callable[[int], bool], round_count: int | None = None) -> None:
        """Run the first `round_count` rounds, by default all.

        After each round, rank zero calls `should_stop` with the number of finished rounds. It raises
        `TimeLimitError` if `max_minutes` stopped the run first.
        """
        context, device = self._context, torch.device(self._cluster.get_local_device(self._device))
        with isolate_process_state(self._device):
            # On every rank, so that none waits for a rank zero that has rejected the model.
            validate_predictions(self._model, context.reader, device)
            if self._cluster.rank == 0:
                self._prepare_store(device)
            self.has_started = True
            context = replace(context, rounds=context.rounds[:round_count])
            self._run_test_loop(context, should_stop, device)
        if self._cluster.rank == 0 and context.options.remaining_seconds <= 0 and not should_stop(len(context.rounds)):
            _require_all_results(context)

    def broadcast[T](self, value: T) -> T:
        """Return rank zero's `value` on every rank that torchrun or SLURM launched, if the test loop finished."""
        if self._strategy is None or self._cluster.launcher is None:
            return value
        if self._cluster.rank > 0:
            return self._strategy.broadcast(value)
        with suppress(RuntimeError):  # a rank that has already exited changes no result
            self._strategy.broadcast(value)
        return value

    def count_queries(self) -> int:
        """Sum each attack's latest query count on each image, including that of an interrupted step."""
        if not self.has_started:
            return 0
        context, query_counts = self._context, {}
        for round_ in context.rounds[1:]:
            for info in context.reader.dataset.samples:
                if context.store.contains(round_.key, info.key):
                    result = context.store.get_entry(round_.key, info.key).read_result()
                    query_counts[round_.entry.scenario, round_.entry.attack, info.key] = result.queries
        return sum(query_counts.values()) + self._unstored_query_count

    def _prepare_store(self, device: torch.device) -> None:
        """Delete the planned rounds' stored results or, to resume, those that the model no longer reproduces."""
        context = self._context
        if context.options.trusts_store:
            return
        if context.options.resume:
            rescorer = Rescorer(self._model, context.policy, context.reader, context.store, device)
            self.reuse = verify_stored_results(rescorer, context.rounds, context.options)
        else:
            context.store.delete_rounds(round_.key for round_ in context.rounds)

    def _run_test_loop(
        self, context: EvaluationContext, should_stop: Callable[[int], bool], device: torch.device
    ) -> None:
        options, cluster = context.options, self._cluster
        trainer = create_trainer(
            cluster,
            self._device,
            [CancellationCallback(), ConsoleProgressBar(hidden=options.quiet), EarlyStopCallback(should_stop, options)],
            ddp_settings={"process_group_backend": "gloo", "timeout": COLLECTIVE_TIMEOUT},
            deterministic="warn" if options.deterministic else None,
            benchmark=device.type == "cuda" and not options.deterministic,
        )
        module = EvaluationModule(context, self._load_model if cluster.spawns_workers else lambda: self._model)
        with closing(module):
            if cluster.world_size == 1:
                module.helper_pool = start_helper_pool(context, self._model, self._load_model, device)
            try:
                trainer.test(module, datamodule=EvaluationDataModule(context), verbose=False)
            finally:
                self._unstored_query_count = module.step_query_count
        self._strategy = trainer.strategy


def _require_all_results(context: EvaluationContext) -> None:
    samples = context.reader.dataset.samples
    is_stored = [context.store.contains(round_.key, info.key) for round_ in context.rounds for info in samples]
    if not all(is_stored):
        raise TimeLimitError(
            f"The run reached --max-minutes {context.options.max_minutes:g} with {sum(is_stored)} of {len(is_stored)} "
            "results stored. Repeat it with --resume to continue, or raise the limit."
        )

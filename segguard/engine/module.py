"""The Lightning module of a check: each test step runs one round on one batch."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch

from segguard.data.dataset import SampleInfo
from segguard.engine.callbacks import QueryCallback
from segguard.engine.datamodule import EvaluationContext, EvaluationStep
from segguard.engine.helper_processes import HelperPool
from segguard.engine.resume import Rescorer
from segguard.engine.worker import Worker
from segguard.errors import TimeLimitError
from segguard.models.base import Model

log = logging.getLogger(__name__)


class EvaluationModule(pl.LightningModule):
    def __init__(self, context: EvaluationContext, load_model: Callable[[], Model]) -> None:
        super().__init__()
        self._context, self._load_model = context, load_model
        self._worker: Worker | None = None
        self.helper_pool: HelperPool | None = None
        self.step_query_count = 0  # of the current step, whose results are not stored yet
        self._completed_query_count = 0  # the budgets of the finished steps

    def setup(self, stage: str) -> None:
        self.model = self._load_model()
        self.model.set_pixel_format(self._context.reader.dataset.pixel_format)

    def on_test_start(self) -> None:
        if self._context.options.deterministic:
            torch.set_num_threads(1)
        self._worker = Worker(self.model, self._context, self.device)
        trainer: Any = self.trainer
        self._query_callbacks = [callback for callback in trainer.callbacks if isinstance(callback, QueryCallback)]
        self._planned_query_count = sum(step.query_count for step in trainer.datamodule.steps)

    def test_step(self, step: EvaluationStep, _batch_index: int) -> None:
        assert self._worker is not None
        self._step = step
        if step.ends_round:  # the gate reads the round's results next
            self._worker.pool.flush()
            return
        with suppress(TimeLimitError):  # every rank goes on to the end of the round, where they stop together
            self._require_remaining_time()
            if step.fits_pattern:
                if self.trainer.is_global_zero:
                    self._worker.store_patterns(step.round, self._record_queries)
            elif step.is_delegated:
                self._delegate_step(step, self._worker)
            else:
                self._worker.process_batch(step.round, step.decoded, self._record_queries)
            self._completed_query_count += step.query_count
            self.step_query_count = 0
        if step.fits_pattern:
            self.trainer.strategy.barrier()

    def get_progress(self) -> tuple[float, str]:
        """Return the completed fraction of this rank's queries, and the current round's name."""
        query_count = self._completed_query_count + min(self.step_query_count, self._step.query_count)
        return query_count / self._planned_query_count, str(self._step.round)

    def close(self) -> None:
        """Terminate the helper processes and wait for pending writes, also after an error."""
        if self.helper_pool:
            self.helper_pool.close()
        if self._worker is not None:
            self._worker.pool.shutdown()

    def _delegate_step(self, step: EvaluationStep, worker: Worker) -> None:
        """Run a step in the helper processes, or in this process if they have failed."""
        if self.helper_pool:
            torch.cuda.empty_cache()
            is_verified = False
            try:
                self.helper_pool.run_round(step.round_index, step.samples, self._record_queries)
                is_complete = len(self._list_stored_samples(step)) == len(step.samples)
                is_verified = is_complete and self._verify_helper_results(step)
            except TimeLimitError:  # keep the finished images for `--resume`
                self.helper_pool.close()
                is_verified = self._verify_helper_results(step)
                raise
            finally:
                if not is_verified:
                    self.helper_pool.close()
                    for info in step.samples:
                        self._context.store.get_entry(step.round.key, info.key).path.unlink(missing_ok=True)
            if is_verified:
                return
            log.warning("A helper process failed or predicts other labels, so the check continues in one process.")
        worker.process_samples(step.round, step.samples, self._record_queries)

    def _verify_helper_results(self, step: EvaluationStep) -> bool:
        """Predict one image's candidates again: a model may depend on process state that pickling does not copy."""
        context, stored_samples = self._context, self._list_stored_samples(step)
        if not stored_samples:
            return False
        rescorer = Rescorer(self.model, context.policy, context.reader, context.store, self.device)
        rounds = [context.rounds[0].entry, step.round.entry]
        return all(rescored.agrees for rescored in rescorer.rescore_sample(stored_samples[0], rounds))

    def _list_stored_samples(self, step: EvaluationStep) -> Sequence[SampleInfo]:
        return [info for info in step.samples if self._context.store.contains(step.round.key, info.key)]

    def _record_queries(self, query_count: int) -> None:
        self.step_query_count += query_count
        for callback in self._query_callbacks:
            callback.on_queries(self.trainer, self)
        self._require_remaining_time()

    def _require_remaining_time(self) -> None:
        if self._context.options.remaining_seconds <= 0:
            raise TimeLimitError

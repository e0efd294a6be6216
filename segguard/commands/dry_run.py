"""`segguard check --dry-run`: run every validation that precedes the attacks, then estimate their cost."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import torch

from segguard.attacks.plan import PlannedAttack
from segguard.commands import references
from segguard.commands.baseline import BaselineLoader
from segguard.commands.inputs import Inputs
from segguard.config.options import Options
from segguard.engine.cluster import detect_cluster
from segguard.engine.datamodule import split_into_batches
from segguard.engine.trainer import isolate_process_state
from segguard.engine.worker import Worker
from segguard.errors import MissingThresholdError
from segguard.evaluation import Evaluation
from segguard.models.loading import ModelSource
from segguard.planning import Round
from segguard.policy import Policy
from segguard.reporting import console
from segguard.reporting.tables import Table
from segguard.results.store import ResultStore

TIMED_QUERIES = 12
WARMUP_STEPS = 2  # which include the preparation and the consistency check


@dataclass(frozen=True)
class CostEstimate:
    scenario: str
    attack: str
    queries: int  # over all images
    seconds: float
    query_seconds: float = 0.0  # the part of `seconds` that is proportional to the query budget


def run_dry_run(model: ModelSource, policy: Policy, options: Options) -> None:
    """Print the estimated cost of a check. Nothing is written to the output directory."""
    references.reject_baseline_in_output(options)
    loader = BaselineLoader(model, policy, options, references.load_baseline_report(options))
    estimates = estimate_costs(loader.load_inputs(), options, loader)
    if loader.attacks_model:
        estimates += [replace(estimate, attack=f"{estimate.attack} (baseline)") for estimate in estimates]
    print_estimates(estimates)


def print_estimates(estimates: Sequence[CostEstimate]) -> None:
    total_queries = sum(estimate.queries for estimate in estimates)
    total = CostEstimate("(all)", "", total_queries, sum(estimate.seconds for estimate in estimates))
    rows = [
        [estimate.scenario, estimate.attack, f"{estimate.queries:,}", str(timedelta(seconds=round(estimate.seconds)))]
        for estimate in (*estimates, total)
    ]
    console.print_table(Table(["Scenario", "Attack", "Queries", "Estimated time"], rows))
    console.print_line("The policy, model and data are valid. This was a dry run: there is no verdict.")


def estimate_costs(inputs: Inputs, options: Options, loader: BaselineLoader | None = None) -> list[CostEstimate]:
    """Extrapolate each attack's cost from `TIMED_QUERIES` queries on the first batch."""
    image_count, world_size = len(inputs.dataset.samples), detect_cluster(options).world_size
    estimates = []
    with run_clean_round(inputs, options, loader) as evaluation, isolate_process_state(evaluation.device):
        timer = _AttackTimer(evaluation)
        for round_ in evaluation.context.rounds:
            if round_.last and (planned := round_.planned):
                round_count = sum(other.planned is planned for other in evaluation.context.rounds)
                if planned.budget.universal:
                    estimates.append(timer.estimate_universal_cost(planned, world_size))
                    continue
                query_seconds, scoring_seconds = timer.estimate_seconds(planned, round_count)
                estimates.append(
                    CostEstimate(
                        planned.scenario,
                        planned.settings.key,
                        queries=planned.queries * image_count,
                        seconds=(query_seconds + scoring_seconds) * image_count / world_size,
                        query_seconds=query_seconds * image_count / world_size,
                    )
                )
    return estimates


@contextmanager
def run_clean_round(inputs: Inputs, options: Options, loader: BaselineLoader | None = None) -> Iterator[Evaluation]:
    """Run the clean round in this process and in a temporary directory, and raise what a check would raise by then."""
    baseline, sources = None, references.load_sources(options)
    if loader and loader.attacks_model:
        loader.validate_model(inputs)
        options = replace(options, requires_verdict=False)  # the baseline can take the place of a minimum threshold
    elif loader:
        baseline = loader.build_baseline(inputs)
    options = replace(options, devices=1, standalone=True, quiet=True)
    with tempfile.TemporaryDirectory(prefix="segguard-") as name:
        directory = Path(name)
        evaluation = Evaluation(
            inputs.model, inputs.dataset, inputs.policy, ResultStore(directory), options, directory, baseline, sources
        )
        evaluation.run_rounds(round_count=1)
        for error in evaluation.gate.compute_result().errors:
            if options.requires_verdict or not isinstance(error, MissingThresholdError):
                raise error
        yield evaluation


class _AttackTimer:
    """Times attacks on an evaluation whose clean round has run."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._model, self._context = evaluation.model, evaluation.context
        self._device = torch.device(evaluation.device)
        self._worker = Worker(self._model, self._context, self._device)
        self._samples = self._context.reader.dataset.samples
        store, clean_key = self._context.store, self._context.rounds[0].key
        clean_results = [store.get_entry(clean_key, info.key).read_result() for info in self._samples]
        self._scoring_seconds = min(result.seconds for result in clean_results)
        self._objects_per_image = round(fmean(len(result.objects) for result in clean_results))

    def estimate_seconds(self, planned: PlannedAttack, round_count: int) -> tuple[float, float]:
        """Estimate one attack's time on one image: that of its queries, and that of scoring its candidates."""
        seconds_per_query, seconds_per_image = self._time_first_batch(planned)
        if not planned.attack.is_search:  # it ran completely, and most of its time is rendering
            return 0.0, seconds_per_image
        candidate_count = round_count * (1 + len(planned.target_classes))
        candidate_count += sum(mark < planned.queries for mark in planned.score_at)
        if planned.attack.targets_objects:
            candidate_count += self._objects_per_image
        return (planned.queries - 1) * seconds_per_query, candidate_count * self._scoring_seconds

    def estimate_universal_cost(self, planned: PlannedAttack, world_size: int) -> CostEstimate:
        """One rank fits the pattern, and each scored image costs one prediction."""
        scored_count = len(self._samples) - len(self._context.reader.dataset.train_indices)
        fit_queries, fit_seconds = planned.queries * planned.attack.is_search, 0.0
        if fit_queries:
            timed = replace(planned, queries=min(TIMED_QUERIES, fit_queries))
            (pattern,) = self._worker.fitter.create_patterns(timed, lambda _count: None)
            fit_seconds = pattern.fit_seconds * fit_queries / timed.queries
        seconds = fit_seconds + self._scoring_seconds * scored_count / world_size
        return CostEstimate(planned.scenario, planned.settings.key, fit_queries + scored_count, seconds, fit_seconds)

    def _time_first_batch(self, planned: PlannedAttack) -> tuple[float, float]:
        """Return the seconds for each query after the warmup, and the total seconds for each image."""
        timestamps: list[float] = []
        query_counts: list[int] = []

        def record_step(query_count: int) -> None:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            timestamps.append(time.perf_counter())
            query_counts.append(query_count)

        context, device = self._context, self._device
        round_ = Round("0", replace(planned, score_at=()), min(TIMED_QUERIES, planned.queries))
        batch = next(split_into_batches(self._samples, round_, self._model, context.options, device))
        decoded = [context.load_prediction(context.reader.decode(info)).to(device) for info in batch]
        start_time = time.perf_counter()
        self._worker.run_batch(round_, decoded, record_step)
        seconds_per_image = (time.perf_counter() - start_time) / len(batch)
        if timed_count := sum(query_counts[WARMUP_STEPS:]):
            return (timestamps[-1] - timestamps[WARMUP_STEPS - 1]) / timed_count, seconds_per_image
        return self._scoring_seconds, seconds_per_image

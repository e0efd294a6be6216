"""Running one round on a batch: the attack, its consistency checks, scoring, and writing the results."""

import gc
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import batched

import numpy as np
import torch

from segguard.attacks.base import MAX_ZERO_GRADIENT_FRACTION, Edit, Extra
from segguard.attacks.plan import PlannedAttack
from segguard.attacks.run import AttackRun, ResumePoint
from segguard.attacks.runner import AttackRunner, ProgressCallback
from segguard.attacks.sample import compact_labels
from segguard.data import SampleInfo
from segguard.engine.datamodule import (
    BackgroundPool,
    DecodedSample,
    EvaluationContext,
    EvaluationStep,
    prefetch_steps,
    split_into_batches,
)
from segguard.engine.precision import (
    AttackedSample,
    ConsistencyChecker,
    InconsistentModeError,
    InferenceModeSelector,
    require_finite,
)
from segguard.engine.sanity_checks import build_out_of_memory_error
from segguard.engine.scoring import Scorer, Submission, describe_clean_result, score_submissions
from segguard.engine.universal import PatternFitter, submit_pattern
from segguard.errors import RunError, TimeLimitError
from segguard.models.base import Model
from segguard.models.inference.runtime import is_out_of_memory
from segguard.planning import Round
from segguard.results.store import (
    ArchiveBuilder,
    Candidate,
    CompletedResult,
    ImageResult,
    ScoredCandidate,
    StoreEntry,
    get_pattern_path,
    list_pattern_paths,
    read_pattern,
    write_pattern,
)

EARLY_CHECKS = (2, 25, 250)  # query counts at which the search is compared with the exact path, before its end
# A consistency check costs several queries. It runs only if it can save at least this many,
MIN_SAVED_QUERIES = 10
CHECK_SPACING = 5  # and only at this multiple of the previous check's query count, or later
MAX_PEERS = 16  # images whose attack state is shared with the others when a search resumes


class Worker:
    """Runs rounds on batches, on one device, and writes the results to the store."""

    def __init__(self, model: Model, context: EvaluationContext, device: torch.device) -> None:
        self.model, self.context, self.device = model, context, device
        self._mode_selector = InferenceModeSelector(model, device, context.options)
        self.fitter = PatternFitter(model, context, device, self._mode_selector)
        self.pool = BackgroundPool()
        self._max_batch_size = 1 << 30  # halved after each out-of-memory error
        self._consistent_modes: set[tuple[str, str]] = set()  # rounds and modes in which a batch was consistent
        self._get_peer_states = lru_cache(maxsize=1)(self._read_peer_states)
        model.to(device)
        model.backward_mode = context.backward_mode

    def process_samples(self, round_: Round, samples: Sequence[SampleInfo], on_queries: ProgressCallback) -> None:
        """Decode, batch and process `samples` outside Lightning's loop, and wait until their results are stored."""
        batches = split_into_batches(samples, round_, self.model, self.context.options, self.device)
        for step in prefetch_steps([EvaluationStep(0, round_, batch) for batch in batches], self.context, self.pool):
            self.process_batch(round_, [decoded.to(self.device) for decoded in step.decoded], on_queries)
        self.pool.flush()

    def run_batch(self, round_: Round, batch: Sequence[DecodedSample], on_queries: ProgressCallback) -> None:
        """Process `batch`, and wait until its results are stored."""
        self.process_batch(round_, batch, on_queries)
        self.pool.flush()

    def process_batch(self, round_: Round, batch: Sequence[DecodedSample], on_queries: ProgressCallback) -> None:
        """Process `batch`, in smaller chunks if memory runs out. `pool.flush` waits for the stored results."""
        is_cohort = round_.planned is not None and round_.planned.cohort
        while batch:
            gc.collect()  # a search and its tasks refer to each other, which keeps the last one's tensors allocated
            chunk, start_time = batch if is_cohort else batch[: self._max_batch_size], time.perf_counter()
            try:
                if round_.planned and round_.is_universal:
                    results = self._score_patterns(round_, round_.planned, chunk, on_queries)
                elif round_.planned:
                    results = self._attack_batch(round_, round_.planned, chunk, on_queries)
                else:
                    results = self._score_clean(chunk, on_queries)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if is_cohort or len(chunk) == 1:
                    raise build_out_of_memory_error([decoded.info for decoded in chunk], error) from error
                self._max_batch_size = len(chunk) // 2
                continue
            seconds = (time.perf_counter() - start_time) / len(chunk)
            for decoded, pending in zip(chunk, results, strict=True):
                pending.result.seconds += seconds
                pending.write_later(self.context.store.get_entry(round_.key, decoded.info.key))
            batch = batch[len(chunk) :]

    def store_patterns(self, round_: Round, on_queries: ProgressCallback) -> None:
        """Create a universal round's patterns unless they are stored. A training image's result has no candidate."""
        planned, store, dataset = round_.planned, self.context.store, self.context.reader.dataset
        assert planned is not None
        directory = store.get_round_directory(round_.key)
        if not list_pattern_paths(directory):
            patterns = self.fitter.create_patterns(planned, on_queries)
            for index, pattern in reversed(list(enumerate(patterns))):  # the first marks the list as complete
                write_pattern(get_pattern_path(directory, index), pattern)
        fit_queries, train_count = planned.queries * planned.attack.is_search, len(dataset.train_indices)
        for position, index in enumerate(dataset.train_indices):
            result = ImageResult(queries=(fit_queries + position) // train_count)  # they sum to `fit_queries`
            store.get_entry(round_.key, dataset.samples[index].key).write(CompletedResult(result, []))

    def _score_patterns(
        self, round_: Round, planned: PlannedAttack, batch: Sequence[DecodedSample], on_queries: ProgressCallback
    ) -> list[PendingResult]:
        patterns = list(map(read_pattern, list_pattern_paths(self.context.store.get_round_directory(round_.key))))
        if not patterns:  # rank zero reached the time limit during the fit
            raise TimeLimitError
        dataset, results = self.context.reader.dataset, []
        fit_seconds = patterns[0].fit_seconds * planned.attack.is_search / (len(dataset) - len(dataset.train_indices))
        search_path = patterns[0].search_path if planned.attack.is_search else None
        for decoded in batch:
            scorer = Scorer(self.context.load_prediction(decoded).make_sample(), len(self.model.classes))
            pending = PendingResult(scorer, self.pool)
            submissions = (submit_pattern(planned, pattern, scorer, decoded.info) for pattern in patterns)
            for _, scored in score_submissions(self.model, submissions):
                pending.add_candidate(scored)
            pending.result = ImageResult(
                queries=len(patterns), seconds=fit_seconds, search_path=search_path, flips_compared=True
            )
            results.append(pending)
        on_queries(len(batch))
        return results

    def _score_clean(self, batch: Sequence[DecodedSample], on_queries: ProgressCallback) -> list[PendingResult]:
        results = []
        for decoded in self.pool.map(self.context.reader.attach_prediction, batch, self._predict_clean(batch)):
            pending = PendingResult(Scorer(decoded.make_sample(), len(self.model.classes)), self.pool)
            scored = pending.scorer.score_clean()
            pending.add_candidate(scored)
            pending.result = describe_clean_result(pending.scorer.sample, scored, self.context.policy)
            results.append(pending)
        on_queries(len(batch))
        return results

    def _predict_clean(self, batch: Sequence[DecodedSample]) -> Iterator[np.ndarray]:
        for group in batched(batch, self.model.concurrency):  # noqa: B911
            for labels in self.model.predict_all([decoded.image for decoded in group]):
                yield compact_labels(labels, len(self.model.classes)).cpu().numpy()

    def _attack_batch(
        self, round_: Round, planned: PlannedAttack, batch: Sequence[DecodedSample], on_queries: ProgressCallback
    ) -> list[PendingResult]:
        """Search in the fastest mode that agrees with the exact path, and repeat the batch if it stops agreeing."""
        resume_points = self._read_resume_points(round_, [decoded.info for decoded in batch])
        samples = [decoded.make_sample() for decoded in self.pool.map(self.context.load_prediction, batch)]
        discarded_queries = np.zeros(len(batch), int)
        for path in self._mode_selector.iterate_paths(planned, samples):
            runner = AttackRunner(planned, samples, self.model, path, round_.stop, resume_points)
            mode_key = round_.key, path.mode.name
            attempt = SearchAttempt(self.model, runner, self.pool, checks_early=mode_key not in self._consistent_modes)
            try:
                results = attempt.run(on_queries)
            except Exception as error:
                self._mode_selector.reject_path(path, error)
                discarded_queries += [
                    run.queries - start.queries for run, start in zip(runner.runs, resume_points, strict=True)
                ]
                continue
            if not self.context.options.deterministic:
                self._consistent_modes.add(mode_key)
            for pending, query_count in zip(results, discarded_queries.tolist(), strict=True):
                pending.result.discarded_queries = query_count
            return results
        raise AssertionError("the exact path is never rejected")

    def _read_resume_points(self, round_: Round, samples: Sequence[SampleInfo]) -> list[ResumePoint]:
        if round_.previous is None or round_.planned is None:
            return [ResumePoint()] * len(samples)
        states = self._get_peer_states(round_.previous.key) if round_.planned.attack.shares_state else {}

        def read_resume_point(round_key: str, info: SampleInfo) -> ResumePoint:
            entry = self.context.store.get_entry(round_key, info.key)
            peer_states = tuple(state for key, state in states.items() if key != info.key)
            return ResumePoint(entry.read_result().queries, entry.read_attack_state(), peer_states)

        return list(self.pool.map(partial(read_resume_point, round_.previous.key), samples))

    def _read_peer_states(self, round_key: str) -> dict[str, dict[str, np.ndarray]]:
        """Read the same images' states for every rank and batch, so that results depend on neither."""
        keys = sorted(info.key for info in self.context.reader.dataset.samples)[:MAX_PEERS]
        return {key: self.context.store.get_entry(round_key, key).read_attack_state() for key in keys}


class PendingResult:
    """One image's result in a round. Each candidate is compressed in the background as soon as it is scored."""

    def __init__(self, scorer: Scorer, pool: BackgroundPool) -> None:
        self.scorer, self._pool = scorer, pool
        self.candidates: list[Candidate] = []
        self.result = ImageResult()
        self.attack_state: dict[str, np.ndarray] = {}
        self._archive = ArchiveBuilder()
        self._futures: list[Future[None]] = []

    def add_candidate(self, scored: ScoredCandidate) -> None:
        index = len(self.candidates)
        self.candidates.append(scored.candidate)
        self._futures.append(self._pool.defer_task(self._archive_candidate, index, scored))

    def write_later(self, entry: StoreEntry) -> None:
        self._pool.defer_task(self._write_archive, entry)

    def _archive_candidate(self, index: int, scored: ScoredCandidate) -> None:
        self._archive.add_candidate(index, self.scorer.add_false_positives(scored))

    def _write_archive(self, entry: StoreEntry) -> None:
        for future in self._futures:  # the pool started them before this task, so this cannot deadlock
            future.result()
        entry.write_archive(self._archive, self.result, self.attack_state)


class SearchAttempt:
    """One attempt at a round on a batch, in one inference mode: searches, scores, and checks consistency."""

    def __init__(self, model: Model, runner: AttackRunner, pool: BackgroundPool, checks_early: bool) -> None:
        self._model, self._path, self._runner, self._pool = model, runner.path, runner, pool
        self._checker = ConsistencyChecker(model, runner.path)
        self._check_at = _plan_early_checks(runner) if checks_early and not runner.path.mode.exact else []
        self._pending = {run: PendingResult(Scorer(run.sample, len(model.classes)), pool) for run in runner.runs}

    def run(self, on_queries: ProgressCallback) -> list[PendingResult]:
        runs = self._runner.runs
        score_at = runs[0].planned.score_at
        while due_runs := self._runner.advance_to({*self._check_at, *score_at}, on_queries):
            self._check_consistency([run for run in due_runs if run.queries in self._check_at])
            self._score_and_record(self._submit_best([run for run in due_runs if run.queries in score_at]))
        zero_gradient_counts = [_count_zero_gradients(run) for run in runs]
        self._check_consistency([run for run in runs if run.planned.attack.is_search and run.queries > 1])
        require_finite(self._model, self._path)
        self._score_and_record(self._submit_extras(runs))
        self._score_and_record(self._submit_best(runs))
        return [self._complete_result(run, count) for run, count in zip(runs, zero_gradient_counts, strict=True)]

    def _score_and_record(self, submissions: Iterable[Submission]) -> None:
        by_scorer = {pending.scorer: pending for pending in self._pending.values()}
        for submission, scored in score_submissions(self._model, submissions):
            by_scorer[submission.scorer].add_candidate(scored)

    def _submit_best(self, runs: Sequence[AttackRun]) -> Iterator[Submission]:
        for run in runs:
            run.start_rendering(self._pool)
        for run in runs:
            yield Submission(self._pending[run].scorer, run.get_best_perturbation(), Candidate(queries=run.queries))

    def _submit_extras(self, runs: Sequence[AttackRun]) -> Iterator[Submission]:
        for run in runs:
            for extra in (extra for extra in run.task.extras if not self._is_redundant(run, extra)):
                candidate = Candidate(queries=run.queries, extra=True, target=extra.target, epsilon=extra.epsilon)
                yield Submission(self._pending[run].scorer, run.build_perturbation(extra.image), candidate)

    def _is_redundant(self, run: AttackRun, extra: Extra) -> bool:
        """Return whether an earlier candidate already hides `extra.hidden_object`, with no more pixels."""
        if extra.hidden_object is None or not isinstance(extra.image, Edit):
            return False
        target, pixel_count = extra.hidden_object, len(extra.image.pixels)
        return any(
            candidate.right[target.object_index] < target.min_true_positives and candidate.pixels <= pixel_count
            for candidate in self._pending[run].candidates
        )

    def _check_consistency(self, runs: Sequence[AttackRun]) -> None:
        attacked = [
            AttackedSample(
                scorer.sample, perturbation.tensor, torch.from_numpy(scored.labels).to(perturbation.tensor.device)
            )
            for (scorer, perturbation, _), scored in score_submissions(self._model, self._submit_best(runs))
            if scored.candidate.pixels
        ]
        if attacked:
            self._checker.require_agreement(attacked)

    def _complete_result(self, run: AttackRun, zero_gradient_count: int) -> PendingResult:
        task, is_suspended = run.task, self._runner.stop < run.planned.queries
        if task.best is task.image and not task.extras and not is_suspended and _has_changed_labels(run):
            raise RunError(f"{run.planned} changed predictions of {run.sample.name} but never set task.best.")
        has_searched = run.planned.attack.is_search and run.queries > 1
        pending = self._pending[run]
        pending.result = ImageResult(
            queries=run.queries,
            search_path=self._path.mode.name if has_searched else None,
            flips_compared=True,
            reverted=torch.stack(task.reverted).tolist() if task.reverted else [],
            zero_gradients=zero_gradient_count,
            untried_objects=run.untried_objects,
        )
        pending.attack_state = {
            name: values.to("cpu", copy=True).numpy() for name, values in task.state.items() if is_suspended
        }
        return pending


def _plan_early_checks(runner: AttackRunner) -> list[int]:
    previous_queries = runner.runs[0].task.previous_queries  # the previous round ended with a check
    query_counts = (queries for queries in EARLY_CHECKS if runner.stop - queries >= max(queries, MIN_SAVED_QUERIES))
    return [queries for queries in query_counts if queries >= CHECK_SPACING * previous_queries]


def _has_changed_labels(run: AttackRun) -> bool:
    """Return whether the attack's last response, if it was a full label map, differs from the clean prediction."""
    labels, clean = run.last_prediction, run.sample.prediction
    if labels is None or labels.shape != clean.shape or run.planned.attack.targets_objects:
        return False
    return bool((labels != clean).any())


def _count_zero_gradients(run: AttackRun) -> int:
    norms = torch.stack(run.gradient_norms).cpu().numpy() if run.gradient_norms else np.ones(1)
    is_finite = np.isfinite(norms).all()
    if not is_finite or np.mean(norms == 0) > MAX_ZERO_GRADIENT_FRACTION:
        raise InconsistentModeError(
            f"{run.planned} got {'zero' if is_finite else 'non-finite'} gradients on {run.sample.name}, so its result "
            "is invalid. Use `auto`, which approximates them (BPDA), or remove the cause: rounding, detach, saturation."
        )
    return int(np.sum(norms == 0))

"""Rescoring stored results, so that `--resume` and `replay` use only those that the model still reproduces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from segguard.attacks.sample import DevicePerturbation
from segguard.config.options import Options
from segguard.data.dataset import SampleInfo
from segguard.engine.datamodule import SampleReader
from segguard.engine.scoring import Scorer, Submission, describe_clean_result, score_submissions
from segguard.errors import InputError, RunError, TimeLimitError
from segguard.metrics.agreement import predictions_agree
from segguard.models.base import Model
from segguard.planning import Round
from segguard.policy import Policy
from segguard.results.report import RoundEntry
from segguard.results.store import CompletedResult, ResultStore, StoreEntry, list_pattern_paths, read_pattern


@dataclass(frozen=True)
class RescoredResult:
    """One image's result in a stored round, with the current model's scores."""

    round: RoundEntry
    completed: CompletedResult
    agrees: bool  # every new prediction equals the stored one, up to floating-point rounding


@dataclass(frozen=True)
class Rescorer:
    model: Model
    policy: Policy
    reader: SampleReader
    store: ResultStore
    device: torch.device

    def rescore_sample(self, info: SampleInfo, rounds: Sequence[RoundEntry]) -> Iterator[RescoredResult]:
        """`rounds` starts with the clean round. Every candidate is validated against its budget again."""
        clean_entry, *attack_entries = (self.store.get_entry(round_.key, info.key) for round_ in rounds)
        # The budget refers to the stored prediction, which other hardware may not reproduce exactly.
        stored_prediction = clean_entry.read_prediction()
        decoded = self.reader.attach_prediction(self.reader.decode(info), stored_prediction)
        sample = decoded.to(self.device).make_sample()
        scorer = Scorer(sample, len(self.model.classes), self.model.predict(sample.image))
        scored = scorer.score_clean()
        result = describe_clean_result(sample, scored, self.policy)
        result.seconds = clean_entry.read_result().seconds
        completed = CompletedResult(result, [replace(scored, labels=stored_prediction)])
        yield RescoredResult(rounds[0], completed, predictions_agree(stored_prediction, scored.labels))
        for round_, entry in zip(rounds[1:], attack_entries, strict=True):
            yield self._rescore_round(scorer, round_, entry)

    def _rescore_round(self, scorer: Scorer, round_: RoundEntry, entry: StoreEntry) -> RescoredResult:
        threat, frame = self.policy.scenarios[str(round_.scenario)].budget, scorer.sample.frame
        result, scored_candidates, agrees = entry.read_result(), [], True
        for index, candidate in enumerate(result.candidates):
            stored = entry.read_perturbation(index, frame.image, threat, frame.pixel_format)
            perturbation = DevicePerturbation.from_array(scorer.sample, stored.image, stored.parameters)
            if excess := threat.excess(perturbation, frame):
                raise RunError(f"The stored '{round_.attack}' perturbation of {frame.name} is over budget: {excess}.")
            ((_, scored),) = score_submissions(self.model, [Submission(scorer, perturbation, candidate)])
            scored_candidates.append(scorer.add_false_positives(scored))
            agrees = agrees and predictions_agree(entry.read_prediction(index), scored.labels)
        return RescoredResult(round_, CompletedResult(result, scored_candidates, entry.read_attack_state()), agrees)


@dataclass(frozen=True)
class ReuseSummary:
    result_count: int = 0  # the finished (image, scenario, attack) results that are reused
    image_count: int = 0  # the clean and attacked images that were predicted again to verify them
    rejection_reason: str | None = None  # why all stored results were deleted


def verify_stored_results(rescorer: Rescorer, rounds: Sequence[Round], options: Options) -> ReuseSummary:
    """Rescore every stored candidate. If one prediction differs from the stored one, delete all of `rounds`."""
    store, result_count, image_count = rescorer.store, 0, 0
    store.delete_rounds([round_.key for round_ in rounds if _has_invalid_pattern(store, round_)])
    for info in rescorer.reader.dataset.samples:
        usable_rounds = _prune_results(store, info, rounds)
        if not usable_rounds:
            continue
        if options.remaining_seconds <= 0:
            raise TimeLimitError(
                f"The run reached --max-minutes {options.max_minutes:g} while it verified the stored results, so it "
                "added none. Repeat it with --resume and a higher limit."
            )
        for rescored in rescorer.rescore_sample(info, [round_.entry for round_ in usable_rounds]):
            if not rescored.agrees:
                store.delete_rounds(round_.key for round_ in rounds)
                return ReuseSummary(rejection_reason=f"the model no longer gives the stored labels for {info.name}")
            store.get_entry(rescored.round.key, info.key).write(rescored.completed)
            result_count += rescored.round.last and rescored.round.scenario is not None
            image_count += len(rescored.completed.scored)
    return ReuseSummary(result_count, image_count)


def _has_invalid_pattern(store: ResultStore, round_: Round) -> bool:
    try:
        for path in list_pattern_paths(store.get_round_directory(round_.key)):
            read_pattern(path)
    except InputError:
        return True
    return False


def _prune_results(store: ResultStore, info: SampleInfo, rounds: Sequence[Round]) -> list[Round]:
    """Delete the image's results that are invalid or that depend on a missing one. Return the remaining rounds."""
    usable_rounds: dict[str, Round] = {}
    for round_ in rounds:
        entry = store.get_entry(round_.key, info.key)
        dependency = round_.previous or rounds[0]
        if (round_ is dependency or dependency.key in usable_rounds) and _is_valid_entry(entry):
            usable_rounds[round_.key] = round_
        else:
            entry.path.unlink(missing_ok=True)
    return list(usable_rounds.values())


def _is_valid_entry(entry: StoreEntry) -> bool:
    """A search on the fast path is valid only if it passed the consistency check against the exact path."""
    try:
        result = entry.read_result()
        for index, candidate in enumerate(result.candidates):
            if candidate.pattern_sha256:
                entry.read_pattern(index)
    except InputError:
        return False
    return entry.is_intact() and (result.flips_compared or result.search_path in (None, "exact"))

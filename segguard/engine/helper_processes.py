"""Helper processes on one GPU, for the searches that run a Python generator for each image.

Such a search is limited by one core, so a small network leaves the GPU idle. Each helper loads the model and stores
the results of some images. If one fails, the main process repeats the round itself, so the failure costs only time,
and an attack's error is raised as it would be without helpers.

A helper runs this module. It reads pickled requests from stdin. On stdout it prints each step's query count, and an
empty line after each request.
"""

import io
import logging
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple, TextIO

import torch

from segguard.attacks.runner import ProgressCallback
from segguard.data.dataset import SampleInfo
from segguard.engine.datamodule import EvaluationContext, is_delegable
from segguard.engine.trainer import isolate_process_state
from segguard.engine.worker import Worker
from segguard.errors import InputError
from segguard.models.base import Model, NetworkModel
from segguard.utils.process import count_cpus

COUNT_VARIABLE = "SEGGUARD_HELPERS"  # overrides `choose_helper_count`, on a CPU too
MAX_HELPERS = 8
CPUS_PER_HELPER = 2
GPU_BYTES_PER_HELPER = 4 << 30
MIN_QUERIES = 5000  # in a check, to amortize the start of a process
HOST_SECONDS_PER_QUERY = 0.003  # the approximate CPU time of one generator step
FAST_PATH_SPEEDUP = 5  # approximately, of a batched half-precision query over an exact prediction
log = logging.getLogger(__name__)


class HelperSetup(NamedTuple):
    """A helper's first request."""

    context: EvaluationContext
    load_model: Callable[[], Model]
    model_hashes: tuple[str, str]
    device: torch.device
    gpu_memory_fraction: float


def start_helper_pool(
    context: EvaluationContext, model: Model, load_model: Callable[[], Model], device: torch.device
) -> HelperPool | None:
    """Return None if helpers would not save time, or if the arguments cannot be pickled."""
    helper_count, memory_fraction = choose_helper_count(context, model, device), 1.0
    if not helper_count:
        return None
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        memory_fraction = free_bytes / total_bytes / (helper_count + 1)
    setup = HelperSetup(context, load_model, (model.sha256, model.config_sha256), device, memory_fraction)
    content = io.BytesIO()
    try:
        _PortablePickler(content).dump(setup)
    except Exception as error:
        log.info("Not starting helper processes: %s", error)
        return None
    return HelperPool(helper_count, content.getvalue())


def choose_helper_count(context: EvaluationContext, model: Model, device: torch.device) -> int:
    """Return how many helpers saturate the GPU and fit in its memory, or 0 if they would not save time."""
    samples = context.reader.dataset.samples
    query_count = sum(
        round_.queries
        for round_ in filter(is_delegable, context.rounds)
        for info in samples
        if not context.store.contains(round_.key, info.key)
    )
    if query_count and (value := os.environ.get(COUNT_VARIABLE)):
        if not value.isdecimal():
            raise InputError(f"{COUNT_VARIABLE}={value} is invalid. Set it to a number of processes, or to 0 for none.")
        return min(int(value), len(samples))
    is_local_network = isinstance(model, NetworkModel) and model.concurrency == 1
    if device.type != "cuda" or query_count < MIN_QUERIES or not is_local_network:
        return 0
    query_seconds = _time_prediction(context, model, device) / FAST_PATH_SPEEDUP
    saturating_count = 1 + math.ceil(HOST_SECONDS_PER_QUERY / query_seconds)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    limits = MAX_HELPERS, len(samples), count_cpus() // CPUS_PER_HELPER, free_bytes // GPU_BYTES_PER_HELPER
    helper_count = min(saturating_count, *limits)
    return helper_count if helper_count > 1 else 0


def _time_prediction(context: EvaluationContext, model: Model, device: torch.device) -> float:
    """Return the seconds that the first image's prediction takes. The sanity checks have warmed up the model."""
    image = context.reader.decode(context.reader.dataset.samples[0]).image.to(device)
    start_time = time.perf_counter()
    model.predict(image).max().item()
    return time.perf_counter() - start_time


class _PortablePickler(pickle.Pickler):
    """Rejects objects of the caller's script. A helper never imports it, because it may have no `__main__` guard."""

    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError(f"{type(value).__name__} is defined in the main script")
        return NotImplemented


class HelperPool:
    """The main process's handle, which is falsy once closed. The helpers load the model while earlier rounds run."""

    def __init__(self, helper_count: int, pickled_setup: bytes) -> None:
        self._processes: list[Popen[bytes]] = []
        self._request_queues: list[SimpleQueue[bytes | None]] = []
        self._responses: SimpleQueue[int | None] = SimpleQueue()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", __name__]
        for _ in range(helper_count):
            process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)
            requests: SimpleQueue[bytes | None] = SimpleQueue()
            requests.put(pickled_setup)
            self._processes.append(process)
            self._request_queues.append(requests)
            threading.Thread(target=self._relay_messages, args=(process, requests), daemon=True).start()

    def __bool__(self) -> bool:
        return bool(self._processes)

    def run_round(self, round_index: int, samples: Sequence[SampleInfo], on_queries: ProgressCallback) -> None:
        """Divide a round's samples among the helpers, and wait until each has finished or failed."""
        for index, requests in enumerate(self._request_queues):
            requests.put(pickle.dumps((round_index, samples[index :: len(self._processes)])))
        for _ in self._processes:
            while (query_count := self._responses.get()) is not None:
                on_queries(query_count)

    def close(self) -> None:
        """Kill the helpers. Results are written atomically, so none is left incomplete."""
        for process, requests in zip(self._processes, self._request_queues, strict=True):
            process.kill()
            requests.put(None)
        for process in self._processes:
            process.wait()
        self._processes, self._request_queues = [], []

    def _relay_messages(self, process: Popen[bytes], requests: SimpleQueue[bytes | None]) -> None:
        """Send one helper its requests. Queue the query counts that it prints, and None after each round."""
        assert process.stdin is not None and process.stdout is not None
        with suppress(OSError), process.stdin, process.stdout:
            for index, request in enumerate(iter(requests.get, None)):
                with suppress(OSError):  # the helper has exited
                    process.stdin.write(request)
                    process.stdin.flush()
                    while (line := process.stdout.readline().strip()).isdigit():
                        self._responses.put(int(line))
                if index:  # the first request is the setup
                    self._responses.put(None)


def serve_requests(responses: TextIO) -> None:
    """The main loop of a helper process."""
    send_response = partial(print, file=responses, flush=True)
    context, load_model, model_hashes, device, gpu_memory_fraction = pickle.load(sys.stdin.buffer)
    with isolate_process_state(str(device)), torch.no_grad():
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_per_process_memory_fraction(gpu_memory_fraction)
        torch.use_deterministic_algorithms(context.options.deterministic, warn_only=True)
        model = load_model()
        model.set_pixel_format(context.reader.dataset.pixel_format)
        if (model.sha256, model.config_sha256) != model_hashes:
            return
        worker = Worker(model, context, device)
        while True:
            send_response()
            round_index, samples = pickle.load(sys.stdin.buffer)
            worker.process_samples(context.rounds[round_index], samples, send_response)


if __name__ == "__main__":
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as private_stdout:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the model may print
        serve_requests(private_stdout)

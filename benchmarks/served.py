"""Queries a second against a loopback server that adds 50 ms to each request: one at a time, and by default."""

import multiprocessing
import sys
import tempfile
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import segguard
from segguard.config.model import ModelSettings
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.inference_server import MODEL_PATH, InferenceServer

LATENCY = 0.05
IMAGE_COUNT = 32
CLASSES = ["red", "green", "blue"]
UINT8_OPTIONS = {
    "datatype": "UINT8",
    "shape": (-1, -1, -1, 3),
    "model": lambda values: {"labels": (values[..., 1] > values[..., 0]).astype(np.uint8)},
}
CASES = {
    "binary, uint8 to labels": ((180, 240), UINT8_OPTIONS | {"binary": True}),
    "binary, uint8 to labels, no batching": ((180, 240), UINT8_OPTIONS | {"binary": True, "shape": (1, -1, -1, 3)}),
    "binary, floats to logits": ((180, 240), {"binary": True}),
    "JSON, uint8 to labels": ((48, 64), UINT8_OPTIONS),
    "JSON, floats to logits": ((48, 64), {}),
    "JSON, uint8 to labels, larger": ((180, 240), UINT8_OPTIONS),
}


class BackloggedServer(ThreadingHTTPServer):
    request_queue_size = 2 * IMAGE_COUNT


def build_model_section(server_options: dict, concurrency: int | None) -> dict:
    normalization = {} if server_options.get("datatype") == "UINT8" else {"mean": 0, "std": 1}
    return {"classes": CLASSES, "client": {"concurrency": concurrency}, **normalization}


def measure_client_rate(url: str, section: dict, images: np.ndarray) -> float:
    """Return the highest rate of three calls of `predict_all`."""
    model = load_model(url, ModelSpec(url, ModelSettings(**section)))
    batch = list(torch.from_numpy(images[: model.concurrency]))
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        model.predict_all(batch)
        seconds.append(time.perf_counter() - started)
    return len(batch) / min(seconds)


def measure_check_rate(url: str, section: dict, images: np.ndarray, queries: int) -> float:
    """Return an attack's query count divided by its reported seconds."""
    with tempfile.TemporaryDirectory() as data_directory:
        for name in ("images", "labels"):
            Path(data_directory, name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image).save(Path(data_directory, f"images/{index}.png"))
            Image.fromarray(image.argmax(2).astype(np.uint8)).save(Path(data_directory, f"labels/{index}.png"))
        scenario = {"budget": {"sparsity": 0.01, "queries": queries}, "attacks": ["sparse_rs"]}
        policy = {"report_only": True, "model": section, "data": {"root": data_directory}, "scenarios": {"s": scenario}}
        report = segguard.check(url, policy, output=Path(data_directory, "out"), device="cpu", mlflow=False, quiet=True)
    attack = report.scenarios["s"].attacks["sparse_rs"]
    return len(images) * attack.queries / attack.seconds


def measure_case(name: str, size: tuple[int, int], server_options: dict) -> None:
    images = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, *size, 3), np.uint8)
    serial, default = build_model_section(server_options, 1), build_model_section(server_options, None)
    with BackloggedServer(
        ("127.0.0.1", 0), InferenceServer(latency=LATENCY, **server_options).create_handler()
    ) as server:
        url = f"http://127.0.0.1:{server.server_port}{MODEL_PATH}"
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            client = measure_client_rate(url, serial, images), measure_client_rate(url, default, images)
            check = (
                measure_check_rate(url, serial, images[:1], queries=20),
                measure_check_rate(url, default, images, queries=20),
            )
        finally:
            process.kill()
    cells = [f"{slow:.0f} to {fast:.0f} ({fast / slow:.1f}×)" for slow, fast in (client, check)]
    print(f"| {name} | {size[1]}×{size[0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print("| Tensors | Size | Client alone | In a check |\n|---|---|---|---|")
    for name, (size, server_options) in CASES.items():
        measure_case(name, size, server_options)

"""Time and peak memory of whole processes: start-up, one check through each interface, and the other commands.

The check has all four threats, with their default suites, and a rule on objects.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from segguard.demo import write_demo
from segguard.demo.scenes import write_scenes

API_SCRIPT = "import segguard; segguard.check('inputs/model.pth', 'p.yaml', mlflow=False, quiet=True)"
CALLBACK_SCRIPT = """
import pytorch_lightning as pl, torch, segguard
class EmptyModule(pl.LightningModule):
    def training_step(self, batch): ...
    def configure_optimizers(self): ...
options = {'fail': False, 'mlflow': False, 'quiet': True}
callback = segguard.SegguardCallback('p.yaml', network=lambda _: 'inputs/model.pth', **options)
pl.Trainer(max_epochs=1, barebones=True, callbacks=[callback]).fit(EmptyModule(), torch.utils.data.DataLoader([0]))
"""
CHECK_ARGUMENTS = ["-m", "segguard", "check", "--model", "inputs/model.pth", "--policy"]
VERDICT_EXIT_CODES = 0, 1  # the exit codes of a finished check
QUERIES = 20
SIZES = (8, 1), (2, 8)  # images, and their scale


def measure_process(label: str, *arguments: str, expected: tuple[int, ...] = (0,)) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in expected:
        raise SystemExit(f"{label} exited with {code}")
    print(f"| {label} | {time.perf_counter() - start:.2f} s | {usage.ru_maxrss / 1024:.0f} MB |", flush=True)


def write_policy(image_count: int, scale: int) -> str:
    write_scenes(Path(f"{image_count}x{scale}"), image_count, scale)
    rules = {"min_clean_miou": 0.5, "classes": {"person": {"max_objects_lost": 0.99}}}
    scenarios = {
        "sparse": {"budget": {"sparsity": 0.001, "queries": QUERIES}, "thresholds": rules},
        "linf": {"budget": {"epsilon": 2, "queries": QUERIES}, "score_at": []},
        "patch": {"budget": {"patch": 0.01, "queries": QUERIES}},
        "weather": {"budget": {"corruptions": "all"}},
    }
    Path("p.yaml").write_text(yaml.safe_dump({"data": {"root": f"{image_count}x{scale}"}, "scenarios": scenarios}))
    return f"{image_count} images of {256 * scale}×{128 * scale}"


def main() -> None:
    write_demo(Path())
    shutil.copyfile("inputs/model.pth", "other.pth")
    Path("bad.yaml").write_text("scenarios: {s: {budget: {sparsity: 5}}}")
    measure_process("--help", "-m", "segguard", "--help")
    measure_process("a policy error", *CHECK_ARGUMENTS, "bad.yaml", expected=(2,))
    measure_process("demo", "-m", "segguard", "demo")
    for images, scale in SIZES:
        measure_process(
            f"CLI, {write_policy(images, scale)}",
            *CHECK_ARGUMENTS,
            "p.yaml",
            "--no-mlflow",
            expected=VERDICT_EXIT_CODES,
        )
        measure_process("Python API, the same", "-c", API_SCRIPT)
        measure_process("callback, the same", "-c", CALLBACK_SCRIPT)
        measure_process("replay, the same", "-m", "segguard", "replay", "reports")
        models = "--model", "inputs/model.pth", "--model", "other.pth"
        measure_process("compare, the same", "-m", "segguard", "compare", *models, "--policy", "p.yaml", "--no-mlflow")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        main()

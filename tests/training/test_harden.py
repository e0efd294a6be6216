"""`segguard harden` and `segguard.Adversary`."""

import copy
import json
import re
import shlex
import signal
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from PIL import Image, ImageOps
from torch import nn

import segguard
from segguard import InputError, Report
from segguard.commands import compare, harden
from segguard.commands.check import run_check
from segguard.commands.inputs import open_model
from segguard.config.options import Options
from segguard.data.overlap import reject_overlap
from segguard.demo.scenes import generate_street_scene as street_scene
from segguard.gate import validation
from segguard.models.formats.mmseg.registry import import_mmseg
from segguard.models.inference.pipeline import Pipeline
from segguard.policy import load_policy
from segguard.reporting.next_steps import suggest_next_steps
from segguard.training import perturbation, trainer
from segguard.training import validation as training_validation
from segguard.training.datamodule import CropBatchDataset, list_crop_configs, load_training_data
from segguard.training.module import HardeningModule, TrainingDuration
from segguard.training.optimization import Student
from segguard.training.perturbation import REPLAY_FACTORS, SINGLE_STEP_FACTORS, BatchPerturber, scale_budget
from segguard.training.validation import ValidationResult, Validator
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore")
UNCHECKED_PATH = "new.pt.checks/unchecked.pt"
UNREACHABLE_THRESHOLD = {"min_robust_miou": 0.99}


def write_scenes(root, seeds, images="images", labels="labels"):
    for seed in seeds:
        for directory, pixels in zip((images, labels), toys.generate_scene(seed), strict=True):
            (root / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / directory / f"{seed}.png")
    return root


@pytest.fixture(autouse=True)
def _quick_validations(monkeypatch):
    monkeypatch.setattr(training_validation, "VALIDATION_QUERIES", 1)


@pytest.fixture
def _accepts_any_result(monkeypatch):
    """For tests of formats and failures, whose few steps improve nothing."""
    monkeypatch.setattr(harden, "list_rejection_causes", lambda *_: [])
    monkeypatch.setattr(harden, "find_max_interpolation", lambda *_: 1.0)


@pytest.fixture
def harden_arguments(tmp_path, data):
    """Write the training scenes, a toy's weights and a policy, and return the arguments of `harden` for them."""

    def write_inputs(toy="tests.support.toys:VulnerableModel", checkpoint="toy.pt", output="new.pt", **settings):
        values = (
            toys.make_policy(data, ["noise"], thresholds=UNREACHABLE_THRESHOLD, model=toys.MODEL | {"factory": toy})
            | settings
        )
        Path("policy.yaml").write_text(yaml.safe_dump(values))
        torch.save(toys.RobustModel().state_dict(), "toy.pt")
        write_scenes(tmp_path / "train", range(10, 16))
        named = f"--model {checkpoint} --policy policy.yaml --train train --output {output}"
        return ["harden", *named.split(), "--device", "cpu", "--no-mlflow"]

    return write_inputs


def is_trained(weights, original=None):
    original = original or toys.RobustModel().state_dict()
    return weights.keys() == original.keys() and any(not torch.equal(weights[key], original[key]) for key in original)


class SmoothingModel(nn.Module):
    """`VulnerableModel` behind a filter that starts as the identity. Learning to blur would fix it."""

    def __init__(self):
        super().__init__()
        self.filter, self.rest = (
            nn.Conv2d(3, 3, 3, padding=1, groups=3, padding_mode="replicate"),
            toys.VulnerableModel(),
        )
        nn.init.dirac_(self.filter.weight, groups=3)
        nn.init.zeros_(self.filter.bias)

    def forward(self, images):
        return 8 * self.rest(self.filter(images))  # as confident as a trained network


def write_smoothing_inputs(harden_arguments, thresholds):
    torch.save(SmoothingModel().state_dict(), "weak.pt")
    scenario = {"budget": {"sparsity": 0.01, "queries": 8}, "attacks": ["auto"], "thresholds": thresholds}
    return harden_arguments("tests.training.test_harden:SmoothingModel", "weak.pt", scenarios={"s": scenario})


@pytest.fixture
def _selects_harmful_weights(monkeypatch):
    """Replace the training by one whose result passed its validation, but never predicts a person."""
    weights = {f"inner.{name}": tensor for name, tensor in toys.RobustModel().state_dict().items()}
    weights["inner.colour.bias"][2] -= 4
    original, result = (ValidationResult(1, {"s": miou}, miou, 0) for miou in (0.1, 0.9))
    monkeypatch.setattr(harden, "train_model", lambda *_: None)
    monkeypatch.setattr(harden, "load_best_checkpoint", lambda _: trainer.BestCheckpoint(weights, result, original))


@pytest.mark.usefixtures("_selects_harmful_weights")
def test_weights_are_interpolated_to_meet_the_clean_limit_on_the_gate(harden_arguments, command, monkeypatch):
    monkeypatch.setattr(harden, "list_rejection_causes", lambda *_: [])
    code, output_text = command(*harden_arguments(), "--steps", 1)
    before, after = (Report.load(f"new.pt.checks/{name}") for name in ("before", "after"))
    assert code == 0 and before.clean.miou - after.clean.miou <= 0.02, output_text
    assert -10.5 < torch.load("new.pt")["colour.bias"][2] < -6.5


@pytest.mark.usefixtures("_selects_harmful_weights")
def test_weights_that_are_worse_on_the_gate_are_deleted(harden_arguments, command, monkeypatch):
    monkeypatch.setattr(harden, "find_max_interpolation", lambda *_: 1.0)
    code, output_text = command(*harden_arguments(), "--steps", 1)
    assert code == 1 and "Nothing was written: on the gate's data, it loses" in output_text, output_text
    assert not Path("new.pt").exists() and not Path(UNCHECKED_PATH).exists()
    assert Report.load("new.pt.checks/after").is_complete


@pytest.mark.parametrize(("confirmed_margin", "last_step"), [(0.1, 2), (0.0, 20)])
def test_training_stops_once_the_policy_attacks_confirm_every_rule_on_the_gate(
    harden_arguments, command, data, monkeypatch, confirmed_margin, last_step, _accepts_any_result
):
    steps, run_confirmation = [], HardeningModule._run_confirmation
    attacked_files, attack_sample = set(), Validator.attack_sample
    monkeypatch.setattr(
        Validator, "attack_sample", lambda self, info: attacked_files.add(info.files.image) or attack_sample(self, info)
    )
    monkeypatch.setattr(HardeningModule, "on_train_end", lambda module: steps.append(module.global_step))
    monkeypatch.setattr(ValidationResult, "compute_regression", lambda *_: 0)
    monkeypatch.setattr(
        HardeningModule,
        "_run_confirmation",
        lambda module: replace(run_confirmation(module), min_margin=confirmed_margin),
    )
    thresholds = {"min_robust_miou": 0.1, "classes": {"person": {"min_robust_object_recall": 0.5}}}
    code, output_text = command(*write_smoothing_inputs(harden_arguments, thresholds), "--steps", 20)
    assert code == 0 and steps == [last_step], output_text
    assert attacked_files >= set(data.glob("images/*"))


@pytest.fixture
def filter_arguments(harden_arguments, monkeypatch):
    """`harden_arguments` with --input-filter, for an L0 scenario."""
    monkeypatch.setattr("segguard.training.selection.TUNING_QUERIES", 8)
    scenario = {"budget": {"sparsity": 0.01, "queries": 12}, "attacks": ["auto"], "thresholds": UNREACHABLE_THRESHOLD}
    return lambda **settings: [*harden_arguments(scenarios={"s": scenario}, **settings), "--input-filter"]


@pytest.mark.parametrize("is_exported", [True, False])
def test_input_filter_is_tuned_and_its_file_reproduces_the_check(filter_arguments, command, is_exported):
    arguments, model, filter_file = filter_arguments(), "toy.pt", "new.pt.filter.json"
    if is_exported:
        arguments = filter_arguments(checkpoint="toy.pt2", output="filter.json", model=toys.MODEL)
        torch.export.save(torch.export.export(toys.VulnerableModel().eval(), (torch.rand(1, 3, 40, 48),)), "toy.pt2")
        model, filter_file = "toy.pt2", "filter.json"
    code, output_text = command(*arguments, "--steps", 2)
    assert code == 0 and filter_file in output_text and ("Training;" in output_text) != is_exported, output_text
    checks = filter_file.removesuffix(".filter.json")
    before, after = (Report.load(f"{checks}.checks/{name}") for name in ("before", "after"))
    assert after.scenarios["s"].worst_case.robust_miou > before.scenarios["s"].worst_case.robust_miou + 0.04
    model = "new.pt" if Path("new.pt").exists() else model
    options = ["--set", f"model.input_filter={filter_file}", "--output", "out", "--no-mlflow"]
    assert command("check", "--model", model, "--policy", "policy.yaml", *options)[0] == 1
    assert Report.load("out").run.config_sha256 == after.run.config_sha256 != before.run.config_sha256
    Path(filter_file).unlink()
    assert command("replay", "out", "--trust-code")[0] == 0


@pytest.mark.parametrize(("duration", "tuned_thresholds"), [([], ["8"]), (["--steps", 1], ["0", "8"])])
def test_filter_without_new_weights_has_the_lowest_threshold_within_the_clean_limit(
    filter_arguments, command, monkeypatch, duration, tuned_thresholds
):
    monkeypatch.setattr(harden.CleanLimit, "measure_slack", lambda limit: (limit._model.filter_threshold - 5) / 200)
    code, output_text = command(*filter_arguments(), *duration)
    assert code == 0 and re.findall(r"The filter's threshold is (\d+)", output_text) == tuned_thresholds, output_text
    assert json.loads(Path("new.pt.filter.json").read_text())["threshold"] == 8 and not Path("new.pt").exists()


@pytest.mark.parametrize(("slack", "filter_threshold", "clean_slack"), [(-0.03, 0, -0.03), (-0.05, None, 0.02)])
def test_training_must_recover_the_clean_drop_of_the_filter(
    filter_arguments, command, monkeypatch, slack, filter_threshold, clean_slack
):
    configs = []
    monkeypatch.setattr(harden.CleanLimit, "measure_slack", lambda *_: slack)
    monkeypatch.setattr(harden, "train_model", lambda config, *_: configs.append(config))
    code, output_text = command(*filter_arguments(), "--steps", 1)
    assert [(config.filter_threshold, config.clean_slack) for config in configs] == [(filter_threshold, clean_slack)]
    assert code == 1 and not Path("new.pt.filter.json").exists(), output_text


def test_harden_fixes_a_planted_weakness_and_logs_both_checks(harden_arguments, command):
    import mlflow

    torch.save(SmoothingModel().state_dict(), "weak.pt")
    original = Path("weak.pt").read_bytes()
    scenario = {"budget": {"sparsity": 0.01, "queries": 20}, "attacks": ["auto"], "thresholds": UNREACHABLE_THRESHOLD}
    arguments = harden_arguments("tests.training.test_harden:SmoothingModel", "weak.pt", scenarios={"s": scenario})
    code, output_text = command(*arguments, "--steps", 80, "--max-clean-drop", 0.1, "--mlflow")
    assert code == 0 and "Training; validation at step" in output_text and "Before" in output_text, output_text
    before, after = (Report.load(f"new.pt.checks/{name}") for name in ("before", "after"))
    robust = [report.scenarios["s"].worst_case.robust_miou for report in (before, after)]
    assert robust[1] > robust[0] + 0.04 and after.clean.miou > before.clean.miou - 0.1
    assert "transfer" in after.scenarios["s"].attacks and Path("weak.pt").read_bytes() == original

    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name("segguard").experiment_id])
    (training,) = (run for run in runs if run.info.run_name.startswith("HARDEN"))
    assert len(runs) == 3 and [training.data.metrics[f"{item}/s/robust_miou"] for item in ("before", "after")] == robust
    steps = sorted(metric.step for metric in client.get_metric_history(training.info.run_id, "held_out/robust_miou"))
    assert steps == [0, 8, 32, 56, 80]


@pytest.mark.usefixtures("_accepts_any_result")
def test_harden_completes_on_corruptions_alone(harden_arguments, command):
    scenario = {"budget": {"corruptions": ["fog"]}, "thresholds": UNREACHABLE_THRESHOLD}
    code, output_text = command(*harden_arguments(scenarios={"s": scenario}), "--steps", 1)
    assert code == 0 and list(Report.load("new.pt.checks/after").scenarios["s"].attacks) == ["fog"], output_text


@pytest.mark.usefixtures("_accepts_any_result")
def test_universal_scenario_is_trained_and_confirmed_per_image(harden_arguments, command, monkeypatch, tmp_path):
    monkeypatch.setattr(ValidationResult, "compute_regression", lambda *_: 0)
    scenarios = {
        name: {"budget": budget | {"queries": 3, "universal": True}, "thresholds": {"min_robust_miou": 0.05}}
        for name, budget in toys.BUDGETS.items()
        if name in ("sparse", "linf")
    }
    arguments = harden_arguments(scenarios=scenarios, data={"root": str(write_scenes(tmp_path / "gate", range(4)))})
    code, output_text = command(*arguments, "--steps", 30)
    assert code == 0 and "Selected step 3 " in output_text and is_trained(torch.load("new.pt")), output_text
    after = Report.load("new.pt.checks/after")
    assert after.is_complete and all(result.is_universal for result in after.scenarios.values())


@pytest.mark.usefixtures("_accepts_any_result")
def test_regression_rules_alone_give_metrics_but_no_verdict(harden_arguments, command):
    scenario = {"budget": {"sparsity": 0.01, "queries": 2}, "attacks": ["auto"], "thresholds": {"max_regression": 0.1}}
    code, output_text = command(*harden_arguments(scenarios={"s": scenario}), "--steps", 1)
    after = Report.load("new.pt.checks/after")
    assert (
        code == 0 and "no verdict" in output_text and "min_clean_miou" in output_text and "PASS" not in output_text
    ), output_text
    assert after.verdict == "error" and after.is_complete and "transfer" in after.scenarios["s"].attacks


@pytest.mark.gpu
@pytest.mark.usefixtures("_accepts_any_result")
def test_harden_trains_against_every_threat_on_a_gpu(harden_arguments, command):
    scenarios = {name: {"budget": budget, "thresholds": UNREACHABLE_THRESHOLD} for name, budget in toys.BUDGETS.items()}
    code, output_text = command(*harden_arguments(scenarios=scenarios), "--steps", 30, "--device", "cuda")
    assert code == 0 and is_trained(torch.load("new.pt")), output_text


class QuantizedModel(SmoothingModel):
    def forward(self, images):
        return super().forward((images * 32).round() / 32)


class NegatedGradientModel(SmoothingModel):
    def forward(self, images):
        logits = super().forward(images)
        if logits.requires_grad:
            logits.register_hook(torch.neg)
        return logits


@pytest.mark.parametrize(("toy", "access"), [(QuantizedModel, "gradients"), (NegatedGradientModel, "labels")])
@pytest.mark.usefixtures("_accepts_any_result")
def test_training_attacks_use_bpda_or_else_labels(toy, access, harden_arguments, command, monkeypatch):
    attack_batch, create_task = perturbation.attack_batch, perturbation.create_task
    accesses, backward_modes = set(), set()

    def record_task(planned, sample, model):
        accesses.add(planned.attack.access)
        backward_modes.add(model.backward_mode)
        return create_task(planned, sample, model)

    def record_attack(planned, *arguments):
        if planned.attack.is_search:
            accesses.add(planned.attack.access)
        return attack_batch(planned, *arguments)

    monkeypatch.setattr(perturbation, "attack_batch", record_attack)
    monkeypatch.setattr(perturbation, "create_task", record_task)
    torch.save(toy().state_dict(), "weak.pt")
    scenario = {
        "budget": {"sparsity": 0.01, "queries": 4},
        "attacks": ["auto"],
        "access": access,
        "thresholds": UNREACHABLE_THRESHOLD,
    }
    code, output_text = command(
        *harden_arguments(f"tests.training.test_harden:{toy.__name__}", "weak.pt", scenarios={"s": scenario}),
        "--steps",
        2,
    )
    assert code == 0 and accesses == {access}, output_text
    assert ("decision-based attacks" in output_text) == (access == "labels")
    assert backward_modes == ({"straight_through"} if access == "gradients" else set())


@pytest.mark.usefixtures("_accepts_any_result")
def test_suggested_harden_command_runs_for_every_threat(harden_arguments, data, command):
    thresholds = UNREACHABLE_THRESHOLD | {"max_regression": 0.01}
    scenarios = {
        name: {"budget": budget | ({"queries": 4} if "queries" in budget else {}), "thresholds": thresholds}
        for name, budget in toys.BUDGETS.items()
    }
    harden_arguments(scenarios=scenarios, data={"root": "elsewhere"})
    options = ["--data", data, "--trust-code", "--first-baseline", "--no-mlflow", "--output", "out"]
    assert command("check", "--model", "toy.pt", "--policy", "policy.yaml", *options)[0] == 1
    (pasted,) = (step.command for step in suggest_next_steps(Report.load("out")) if "segguard harden" in step.command)
    code, output_text = command(*shlex.split(pasted.replace("TRAINING_DIR", "train"))[1:], "--steps", 4, "--no-mlflow")
    assert code == 0 and is_trained(torch.load("toy-hardened.pt")), output_text
    assert Report.load("toy-hardened.pt.checks/after").scenarios.keys() == scenarios.keys()


@pytest.mark.usefixtures("_accepts_any_result")
def test_mmseg_opens_the_new_checkpoint(harden_arguments, demo, command):
    from mmengine import Config
    from mmengine.logging import HistoryBuffer

    import_mmseg()
    from mmseg.apis import init_model

    original = torch.load(demo[0])
    Config.fromstring(original["meta"]["cfg"], ".py").dump("config.py")
    torch.save(original | {"message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}}}, "old.pth")
    gate = {"root": load_policy(demo[1]).data.root, "sample": 2}
    arguments = harden_arguments(checkpoint="old.pth", output="new.pth", model={}, data=gate)
    code, output_text = command(*arguments, "--steps", 1, "--config", "config.py", "--import", "tests.support.toys")
    assert code == 0, output_text
    new = torch.load("new.pth")
    assert new["meta"] == original["meta"] and is_trained(new["state_dict"], original["state_dict"])
    loaded = init_model("config.py", "new.pth", device="cpu").state_dict()
    for key, value in new["state_dict"].items():
        assert value.dtype == original["state_dict"][key].dtype and torch.equal(
            loaded[key], value.to(loaded[key].dtype)
        )


class SegmentationModule(pl.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters("settings")
        self.net = toys.VulnerableModel()


@pytest.mark.usefixtures("_accepts_any_result")
def test_lightning_opens_the_new_checkpoint(harden_arguments, command):
    settings = {"options": Namespace(rate=0.1), "directory": Path("logs")}
    user_trainer = pl.Trainer(barebones=True, accelerator="cpu")
    user_trainer.strategy.connect(SegmentationModule(settings))
    user_trainer.save_checkpoint("old.ckpt")
    assert command(*harden_arguments(checkpoint="old.ckpt", output="new.ckpt"), "--steps", 2)[0] == 0
    loaded = SegmentationModule.load_from_checkpoint("new.ckpt", weights_only=False)
    assert loaded.hparams.settings == settings and is_trained(loaded.net.state_dict())


@pytest.mark.usefixtures("_accepts_any_result")
def test_safetensors_keep_their_metadata_and_need_no_annotations(harden_arguments, data, command):
    safetensors.torch.save_file(toys.RobustModel().state_dict(), "old.safetensors", {"author": "us"})
    arguments = harden_arguments(checkpoint="old.safetensors", data={"root": str(data), "ground_truth": "prediction"})
    code, output_text = command(*arguments, "--steps", 2)
    assert code == 2 and "End it in '.safetensors'" in output_text
    code, output_text = command(*arguments, "--steps", 2, "--output", "new.safetensors")
    assert code == 0 and "cannot show a clean loss" in output_text
    assert is_trained(safetensors.torch.load_file("new.safetensors"))
    with safetensors.safe_open("new.safetensors", "pt") as file:
        assert file.metadata() == {"author": "us"}


@pytest.mark.usefixtures("_accepts_any_result")
def test_transformers_loads_the_hardened_directory(harden_arguments, command, monkeypatch):
    import transformers

    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8, id2label=dict(enumerate(toys.CLASSES))
    )
    config.initializer_range = 0.5
    monkeypatch.setattr(validation, "MIN_GAIN_OVER_CHANCE", -1)  # the weights are random
    original = transformers.SegformerForSemanticSegmentation(config)
    original.save_pretrained("old")
    transformers.SegformerImageProcessor(size={"height": 32, "width": 64}).save_pretrained("old")
    code, output_text = command(*harden_arguments(checkpoint="old", output="new", model={}), "--steps", 1)
    assert code == 0, output_text
    loaded = transformers.AutoModelForSemanticSegmentation.from_pretrained("new")
    assert is_trained(loaded.state_dict(), original.state_dict()) and loaded.config.id2label == config.id2label
    assert transformers.SegformerImageProcessor.from_pretrained("new").size["width"] == 64


def test_two_processes_train_until_the_time_limit(harden_arguments, command, monkeypatch):
    def run_single_process(model, policy, options, inputs):
        return run_check(model, policy, replace(options, devices=1), inputs)

    monkeypatch.setattr(compare, "run_check", run_single_process)  # more workers would take seconds to start
    code, output_text = command(*harden_arguments(), "--devices", 2, "--minutes", 0.02)
    # The step count follows the machine's speed, so the trained weights may or may not be an improvement.
    assert "Selected step" in output_text or "exceed the clean limit" in output_text, output_text
    assert (code, Path("new.pt").exists()) in {(0, True), (1, False)}


@pytest.mark.parametrize(
    ("failure", "step", "expected", "is_written"),
    [
        ("signal SIGINT", 12, 128 + signal.SIGINT, True),
        ("signal SIGTERM", 12, 128 + signal.SIGTERM, True),
        ("signal SIGTERM", 2, 128 + signal.SIGTERM, False),
        ("nan", 12, 3, True),
        ("memory", 12, 3, True),
    ],
)
@pytest.mark.usefixtures("_accepts_any_result")
def test_interrupted_training_leaves_at_most_unchecked_weights(
    harden_arguments, command, monkeypatch, failure, step, expected, is_written
):
    def start_failure(module, _batch, index):
        if index == step:
            monkeypatch.setenv("TOY_FAULT", failure)

    monkeypatch.setenv("TOY_AFTER", "0")
    monkeypatch.setattr(HardeningModule, "on_train_batch_start", start_failure)
    code, output_text = command(*harden_arguments("tests.support.toys:FailingModel"), "--steps", 50)
    assert code == expected and "new.pt was not written" in output_text, output_text
    weight_files = {str(path) for path in Path().rglob("*.pt")} - {"toy.pt"}
    assert weight_files == ({UNCHECKED_PATH} if is_written else set()) and (UNCHECKED_PATH in output_text) == is_written
    assert not is_trained(torch.load("toy.pt")) and ("--batch-size" in output_text) == (failure == "memory")
    if is_written:
        weights = torch.load(UNCHECKED_PATH)
        assert is_trained(weights) and all(item.isfinite().all() for item in weights.values())


@pytest.mark.usefixtures("_accepts_any_result")
def test_output_appears_only_after_its_check_and_can_be_replayed(harden_arguments, command, monkeypatch):
    def run_cancelled_check(*_arguments):
        assert Path(UNCHECKED_PATH).exists() and not Path("new.pt").exists()
        raise KeyboardInterrupt

    arguments = [*harden_arguments(), "--steps", 1]
    with monkeypatch.context() as patch:
        patch.setattr(compare, "run_check", run_cancelled_check)
        assert command(*arguments)[0] == 128 + signal.SIGINT and not Path("new.pt").exists()
    assert command(*arguments)[0] == 0 and not Path(UNCHECKED_PATH).exists()
    assert command("replay", "new.pt.checks/after", "--trust-code")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--minutes or --steps"),
        ("--minutes nan", "--minutes or --steps"),
        ("--steps 0", "--minutes or --steps"),
        ("--steps 1 --output toy.pt", "already exists"),
        ("--steps 1 --output toy.pt/new.pt", "cannot write there"),
        ("--steps 1 --train nowhere", "does not exist"),
        ("--steps 1 --train train/labels", "--train train/labels"),
        ("--steps 1 --data train", "in the gate's data"),
        ("--steps 1 --model model.pt2", "cannot be trained"),
        ("--steps 1 --model unskilled.pt", "no better than chance"),
    ],
)
def test_invalid_input_is_rejected_before_training(harden_arguments, command, options, message):
    arguments = harden_arguments()
    torch.save({key: -value for key, value in toys.RobustModel().state_dict().items()}, "unskilled.pt")
    if "model.pt2" in options:
        torch.export.save(torch.export.export(toys.VulnerableModel().eval(), (torch.rand(1, 3, 40, 48),)), "model.pt2")
    code, output_text = command(*arguments, *options.split())
    assert code == 2 and message in output_text and "Training;" not in output_text, output_text
    assert not Path("new.pt").exists() and not is_trained(torch.load("toy.pt"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("renamed.png", lambda image: image),
        ("compressed.jpg", lambda image: image),
        ("mirrored.png", ImageOps.mirror),
        ("halved.png", lambda image: image.resize((image.width // 2, image.height // 2), Image.Resampling.BILINEAR)),
        ("nearest.png", lambda image: image.resize((image.width // 3, image.height // 3), Image.Resampling.NEAREST)),
        ("strided.png", lambda image: ImageOps.mirror(Image.fromarray(np.array(image)[::2, ::2]))),
        ("darker.png", lambda image: image.point(lambda level: 0.7 * level)),
    ],
)
def test_copy_of_an_evaluation_image_is_rejected(demo, name, change):
    first, *others = sorted(Path(load_policy(demo[1]).data.root, "images").iterdir())
    change(Image.open(first)).save(name)
    reject_overlap([Path(name)], others)
    with pytest.raises(InputError, match=f"{name}: it is a copy of .*{first.name}"):
        reject_overlap([Path(name)], [*others, first])


def test_distinct_dark_images_are_not_rejected_as_copies():
    for seed in (0, 1):
        Image.fromarray(toys.generate_scene(seed)[0] // 64).save(f"{seed}.png")
    reject_overlap([Path("0.png")], [Path("1.png")])
    with pytest.raises(InputError):
        reject_overlap([Path("0.png")], [Path("0.png")])


def test_training_split_is_discovered_and_partitioned(tmp_path):
    write_scenes(tmp_path, range(3), "images/val", "labels/val")
    write_scenes(tmp_path, range(10, 22), "images/train", "labels/train")
    policy = load_policy(toys.make_policy(tmp_path))
    data = load_training_data(
        tmp_path, policy, open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    )
    training, validation = (
        {int(Path(item.name).stem) for item in part} for part in (data.training_samples, data.validation_samples)
    )
    assert len(validation) == 2 and not training & validation and training | validation == set(range(10, 22))


def test_most_crops_contain_a_small_critical_class(tmp_path):
    root = toys.write_scenes(tmp_path / "train", [(200, 300)] * 4)
    gate = write_scenes(tmp_path / "gate", [10])

    def count_crops_with_a_person(critical_classes):
        policy = load_policy(toys.make_policy(gate, critical_classes=critical_classes))
        model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
        crop_config = list_crop_configs(model.pipeline, (200, 300))[0]
        crops = next(iter(CropBatchDataset(load_training_data(root, policy, model), crop_config, 100, [0])))
        assert {crop.image.shape for crop in crops} == {(*crop_config.input_size, 3)}
        return sum((crop.ground_truth == toys.CLASSES.index("person")).any() for crop in crops)

    assert count_crops_with_a_person(["person"]) > 60 > count_crops_with_a_person([])


@pytest.mark.parametrize(
    ("deployed", "in_file", "in_network"),
    [
        (Pipeline(), (512, 512), (512, 512)),
        (Pipeline(resize=lambda size: (256, 512)), (512, 1024), (128, 256)),
        (Pipeline(crop=(768, 768), stride=(512, 512), via_input=True), (384, 384), (384, 384)),
    ],
)
def test_crops_of_a_large_image_keep_the_deployed_scale(deployed, in_file, in_network):
    crop_config = list_crop_configs(deployed, (1024, 2048))[0]
    assert (
        crop_config.compute_crop_size((1024, 2048)) == in_file
        and crop_config.pipeline.compute_input_size(in_file) == in_network
    )


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ({"sparsity": 0.01}, "4% of pixels, 4% of each class"),
        ({"sparsity": 0.00001, "class_sparsity": 0.5}, "0.2% of pixels, 50% of each class"),
        ({"pixels": 40}, "0.4% of pixels"),
        ({"patch": 0.01}, "4%"),
        ({"patch": 0.2}, "25%"),
    ],
)
def test_budget_is_scaled_for_a_quarter_size_crop(budget, expected):
    policy = load_policy(toys.make_policy(".", scenarios={"s": {"budget": budget | {"queries": 10}}}))
    assert expected in scale_budget(policy.scenarios["s"].budget, SINGLE_STEP_FACTORS, 40_000, 10_000).describe()


class WrongBf16GradientModel(toys.VulnerableModel):
    def forward(self, images):
        scores = super().forward(images)
        if scores.requires_grad and scores.dtype == torch.bfloat16:
            scores.register_hook(torch.neg)
        return scores


@pytest.mark.parametrize(("toy", "dtype"), [(toys.VulnerableModel, torch.bfloat16), (WrongBf16GradientModel, None)])
def test_bf16_is_used_only_if_its_gradient_matches_fp32(toy, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    model = open_model(toy(), load_policy(toys.make_policy(".")).model, "directory", Options())[0]
    assert Student(model, (40, 48), torch.device("cpu"), None).crop_model.network.dtype == dtype


def test_learning_rate_is_lowered_for_a_sensitive_parameter():
    def compute_bias_rate(activation_scale):
        network = nn.Sequential(nn.Conv2d(3, 3, 1), toys.RobustModel())
        network[0].weight.data, network[0].bias.data = activation_scale * torch.eye(3)[..., None, None], torch.zeros(3)
        network[1].colour.weight.data /= activation_scale
        model = open_model(network, load_policy(toys.make_policy(".")).model, "directory", Options())[0]
        student = Student(model, (40, 48), torch.device("cpu"), None)
        torch.manual_seed(0)
        return student.create_parameter_groups([torch.tensor(toys.generate_scene(0)[0])], last_layer_rate=1)[1]["lr"]

    assert compute_bias_rate(0.001) == pytest.approx(compute_bias_rate(0.01) / 10, rel=0.01)


def test_learning_rates_fall_over_the_late_layers():
    network = nn.Sequential(*(nn.Conv2d(3, 3, 1, bias=False) for _ in range(8)))
    model = open_model(network, load_policy(toys.make_policy(".")).model, "directory", Options())[0]
    student = Student(model, (40, 48), torch.device("cpu"), None)

    def compute_rates(last_layer_rate):
        torch.manual_seed(0)
        groups = student.create_parameter_groups([torch.tensor(toys.generate_scene(0)[0])], last_layer_rate)
        return np.array([group["lr"] for group in groups])

    assert compute_rates(0) / compute_rates(1) == pytest.approx([1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.usefixtures("_accepts_any_result")
def test_about_a_quarter_of_the_l0_steps_train_on_new_clean_crops(harden_arguments, command, monkeypatch):
    steps, compute_loss = [], Student.compute_loss

    def record_step(student, crops, targets):
        steps.append((targets, crops[0].requires_grad))
        return compute_loss(student, crops, targets)

    monkeypatch.setattr(HardeningModule, "on_train_start", lambda _: steps.clear())
    monkeypatch.setattr(Student, "compute_loss", record_step)
    assert command(*write_smoothing_inputs(harden_arguments, UNREACHABLE_THRESHOLD), "--steps", 60)[0] == 0
    clean_targets = [targets for targets, is_attacked in steps if not is_attacked]
    assert 0.15 < len(clean_targets) / len(steps) <= 0.25
    assert all(sum(targets is other for other, _ in steps) == 1 for targets in clean_targets)


@pytest.mark.parametrize(("epsilon", "expected"), [(2, 4), ([1, 4], 6), (16, 16)])
def test_training_epsilon_is_raised_up_to_a_limit(epsilon, expected):
    policy = load_policy(toys.make_policy(".", scenarios={"s": {"budget": {"epsilon": epsilon, "queries": 10}}}))
    assert scale_budget(policy.scenarios["s"].budget, REPLAY_FACTORS, 1, 1).epsilon == (expected,)


def test_long_training_validates_periodically_and_ends_within_its_duration(monkeypatch):
    now, validation_times = 0, []
    monkeypatch.setattr("time.monotonic", lambda: now)
    schedule, module = trainer.TrainingSchedule(TrainingDuration(minutes=600)), Namespace(progress=0)
    state = Namespace(global_step=1, should_stop=False, strategy=Namespace(broadcast=lambda value: value))
    state.val_check_batch = 1
    schedule.on_train_start(state, module)
    while state.val_check_batch == 1 or not state.should_stop:
        if state.val_check_batch == 1:
            schedule.on_validation_start(state, module)
            now += 5
            schedule.on_validation_end(state, module)
            validation_times.append(now)
        if state.should_stop:
            break
        now += 5
        schedule.on_train_batch_end(state, module)
    assert 34_000 < now == validation_times[-1] <= 36_000
    assert np.diff(validation_times).max() <= trainer.MAX_VALIDATION_INTERVAL + 15


@pytest.mark.usefixtures("_accepts_any_result")
def test_first_validation_fixes_how_many_images_fit_its_time(harden_arguments, command, monkeypatch):
    attack_sample, names = training_validation.Validator.attack_sample, []

    def record_name(validator, info):
        names.append(info.name)
        return attack_sample(validator, info)

    monkeypatch.setattr(training_validation.Validator, "attack_sample", record_name)
    monkeypatch.setattr("segguard.training.datamodule.VALIDATION_FRACTION", 0.5)
    monkeypatch.setattr("segguard.training.module.time", Namespace(monotonic=lambda: 20 * len(names)))
    assert command(*harden_arguments(), "--steps", 1, "--minutes", 60)[0] == 0
    assert len(names) == 4 and names[:2] == names[2:]  # a third image would end after 60 s, and the limit is 54 s


def make_batch():
    images, labels = (
        torch.from_numpy(np.stack(item)) for item in zip(*map(toys.generate_scene, range(3)), strict=True)
    )
    return images.permute(0, 3, 1, 2) / 255, labels.long()


def make_threat_policy(threat):
    return toys.make_policy(".", scenarios={"s": {"budget": toys.BUDGETS[threat]}})


def create_adversary(threat):
    return segguard.Adversary(make_threat_policy(threat))


@pytest.mark.parametrize(
    ("threat", "max_pixel_fraction", "max_levels"),
    [("sparse", 0.1, 255), ("linf", 1, 20), ("patch", 0.02, 255), ("corruption", 1, 255)],
)
def test_adversary_applies_each_treatment_within_the_budget(threat, max_pixel_fraction, max_levels):
    images, labels = make_batch()
    levels = (255 * (create_adversary(threat)(toys.VulnerableModel(), images, labels) - images)).round().abs().amax(1)
    searched, noisy, clean = (levels > 0).float().mean((1, 2))
    assert (
        0 < searched <= max_pixel_fraction
        and 0 < noisy <= max_pixel_fraction
        and clean == 0
        and levels.max() <= max_levels
    )


@pytest.mark.parametrize("threat", ["sparse", "linf", "patch"])
def test_one_query_search_causes_more_errors_than_noise(demo, threat):
    policy = load_policy(demo[1])
    model = open_model(demo[0], policy.model, "directory", Options())[0]
    images, targets = zip(*(map(torch.tensor, street_scene(seed)) for seed in range(2)), strict=True)

    def count_wrong_pixels(treatment):
        perturber = BatchPerturber(
            load_policy(make_threat_policy(threat)), model, [0], SINGLE_STEP_FACTORS, mix=[treatment]
        )
        perturbed = perturber.perturb_batch(images, [target.long() for target in targets])
        return sum((model.predict(image) != target).sum() for image, target in zip(perturbed, targets, strict=True))

    assert count_wrong_pixels("search") > count_wrong_pixels("noise")


def test_the_adversary_searches_through_quantization():
    images, labels = make_batch()
    module = QuantizedModel()

    def compute_loss(treatment):
        perturb = segguard.Adversary(make_threat_policy("linf"), mix=[treatment])
        return F.cross_entropy(module(perturb(module, images, labels)), labels)

    assert compute_loss("search") > 1.2 * compute_loss("noise")


def test_adversary_preserves_module_mode_state_and_gradients():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval(), toys.VulnerableModel())
    state, (images, labels) = copy.deepcopy(network.state_dict()), make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        perturbed = create_adversary("sparse")(network, images, labels.masked_fill(labels == 0, 255))
        assert [layer.training for layer in network] == [True, False, True]
        assert not is_trained(network.state_dict(), state) and all(item.grad is None for item in network.parameters())
        F.cross_entropy(network(perturbed), labels).backward()
    assert all(item.grad is not None for item in network.parameters())


def test_adversary_rejects_a_differently_normalized_batch():
    images, labels = make_batch()
    with pytest.raises(InputError, match=r"model\.mean"):
        create_adversary("sparse")(toys.VulnerableModel(), (images - 0.45) / 0.225, labels)
    with pytest.raises(InputError, match="B×C×H×W"):
        create_adversary("sparse")(toys.VulnerableModel(), images[0], labels)

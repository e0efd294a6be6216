"""The callback and the pytest fixture."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from segguard import GateFailed, InputError, SegguardCallback
from tests.support import toys


class ToyTrainingModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toys.VulnerableModel()

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, _):
        self.log("loss", loss := self(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_callback_gates_without_changing_trainer_state(data):
    def fit_module(*callbacks):
        pl.seed_everything(1, verbose=False)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module = (
            pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=list(callbacks), **quiet),
            ToyTrainingModule(),
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.rand(2, 3, 8, 8) + random.random()))
        state = module.training, module.trainer is trainer, trainer.global_step, float(trainer.callback_metrics["loss"])
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), dict(os.environ)
        return state, settings, module.net.colour.bias.tolist(), (random.random(), np.random.rand(), torch.rand(1))

    def create_callback(min_miou, **options):
        return SegguardCallback(
            toys.make_policy(data, thresholds={"min_robust_miou": min_miou}), mlflow=False, **options
        )

    passing, reporting = (
        create_callback(0.1, deterministic=True),
        create_callback(0.9, fail=False, network=lambda module: module.net),
    )
    assert fit_module(passing, reporting) == fit_module()
    assert passing.report.passed and reporting.report.verdict == "fail"
    with pytest.raises(GateFailed, match=r"below the minimum of 0\.9"):
        fit_module(create_callback(0.9))
    with pytest.raises(InputError):
        create_callback(9)


class DegradingTrainingModule(ToyTrainingModule):
    """Is accurate in its first epoch only, which `ModelCheckpoint` therefore selects."""

    def on_train_epoch_start(self):
        self.net.colour.bias.data[2] -= 100 * self.current_epoch

    def on_train_epoch_end(self):
        self.log("error", float(self.current_epoch))


@pytest.mark.filterwarnings("ignore")
def test_callback_gates_the_checkpoint_that_was_selected(data):
    policy = toys.make_policy(data, ["noise"], queries=2, thresholds={"min_robust_miou": 0.1})
    best = SegguardCallback(policy, fail=False, mlflow=False)
    last = SegguardCallback(policy, ckpt_path="last", fail=False, mlflow=False)
    checkpoints = [pl.callbacks.ModelCheckpoint("periodic"), pl.callbacks.ModelCheckpoint("best", monitor="error")]
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=[best, last, *checkpoints])
    module = DegradingTrainingModule()
    trainer.fit(module, torch.utils.data.DataLoader(torch.zeros(1, 3, 8, 8)))
    assert best.report.clean.miou == 1 and last.report.clean.miou < 0.7
    assert module.net.colour.bias[2] < -99
    with pytest.raises(InputError, match="final weights"):
        SegguardCallback(policy, network=lambda _: module.net).on_fit_end(trainer, module)


METRIC = "segguard/s/robust_miou"


class ScheduledTrainingModule(ToyTrainingModule):
    """Has its highest robust mIoU in epoch 1, and its outputs are NaN from epoch 3 on."""

    def on_train_epoch_start(self):
        self.register_buffer("epoch", torch.tensor(self.current_epoch))

    def forward(self, images):
        logits = self.net(images) if self.epoch == 1 else self.net.colour(images)
        return logits * torch.nan if self.epoch >= 3 and not self.training else logits

    def validation_step(self, batch, _):
        pass


def fit_scheduled_module(callbacks, validates=False, **settings):
    module, loader = ScheduledTrainingModule(), torch.utils.data.DataLoader(torch.zeros(2, 3, 8, 8))
    module.register_buffer("epoch", torch.tensor(0))
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, enable_progress_bar=False, **settings)
    trainer.fit(module, loader, loader if validates else None)
    return trainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("every_n_epochs", "val_check_interval"), [(1, None), (1, 0.5), (2, 1.0)])
def test_monitors_select_the_most_robust_epoch(every_n_epochs, val_check_interval, data):
    policy = toys.make_policy(data, ["noise"], thresholds={"min_robust_miou": 0.1})
    gate = SegguardCallback(policy, every_n_epochs=every_n_epochs, mlflow=False, quiet=True)
    checkpoint = pl.callbacks.ModelCheckpoint("best", "{epoch}", monitor=METRIC, mode="max")
    stopping = pl.callbacks.EarlyStopping(METRIC, mode="max", patience=5 if val_check_interval == 0.5 else 2)
    trainer = fit_scheduled_module(
        [checkpoint, stopping, gate], bool(val_check_interval), val_check_interval=val_check_interval, max_epochs=9
    )
    assert Path(checkpoint.best_model_path).stem == "epoch=1" and trainer.current_epoch == 4
    assert trainer.callback_metrics[METRIC] == 0  # the weights of epoch 3 cannot be evaluated
    assert gate.report.scenarios["s"].worst_case.robust_miou == pytest.approx(float(checkpoint.best_model_score))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("data_section", [{"root": "missing"}, {}])
def test_missing_data_is_reported_before_the_first_epoch(data_section, data):
    module = ToyTrainingModule()
    module.training_step = lambda *_: pytest.fail("training started")
    policy = toys.make_policy(data) | {"data": data_section}
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[SegguardCallback(policy)])
    with pytest.raises(InputError, match=r"missing|data\.root"):
        trainer.fit(module, torch.utils.data.DataLoader(torch.zeros(1, 3, 8, 8)))


@pytest.mark.filterwarnings("ignore")
def test_training_run_gets_the_verdict_and_a_link(data, monkeypatch):
    import mlflow

    monkeypatch.setattr(mlflow, "set_tracking_uri", lambda uri: monkeypatch.setenv("MLFLOW_TRACKING_URI", uri))
    logger = pl.loggers.MLFlowLogger("training", tracking_uri=f"sqlite:///{Path('runs.db').resolve()}")
    policy = toys.make_policy(data, ["noise"], thresholds={"min_robust_miou": 0.99})
    with pytest.raises(GateFailed):
        fit_scheduled_module([SegguardCallback(policy, every_n_epochs=1, quiet=True)], logger=logger, max_epochs=1)
    run = logger.experiment.get_run(logger.run_id).data
    assert run.tags["segguard.verdict"] == "fail" and 0 < run.metrics[METRIC] < 0.99
    assert run.tags["segguard.link"] == Path("reports/report.html").resolve().as_uri()
    assert logger.experiment.get_run(run.tags["segguard.run_id"]).data.tags["verdict"] == "fail"


def test_fixture_fails_the_test_on_a_breach(pytester, data):
    pytester.makepyfile(f"""
import pytest
from tests.support import toys
POLICY = toys.make_policy({str(data)!r}, thresholds={{"min_clean_miou": 0.5, "max_miou_drop": 0.1}})
@pytest.fixture(scope="module")
def report(segguard_check): return segguard_check(toys.VulnerableModel(), POLICY, fail=False)
def test_shared_report(report): assert report.verdict == "fail"
def test_robust_model(segguard_check): segguard_check(toys.RobustModel(), POLICY)
def test_vulnerable_model(segguard_check): segguard_check(toys.VulnerableModel(), POLICY)
""")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*mIoU drop is*"])
    assert Path(re.search(r"^E +Report: (.*)", result.stdout.str(), re.MULTILINE)[1]).is_file()

"""A transformers model with an adapter, from MLflow, and beside a policy that contradicts its processor."""

import shutil
from pathlib import Path

import mlflow
import pytest
import transformers

from segguard import InputError
from segguard.commands.inputs import open_model
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.models.formats import huggingface

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segformer")
    config = transformers.SegformerConfig(
        hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8, id2label=dict(enumerate("abc"))
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(directory)
    transformers.SegformerImageProcessorPil(size={"height": 32, "width": 64}).save_pretrained(directory)
    return directory


def load_source(source, **settings):
    return open_model(str(source), ModelSettings(**settings), "folder", Options())[0]


def test_adapter_without_peft_is_rejected(saved_model, monkeypatch):
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    shutil.copytree(saved_model, "model")
    Path("model/adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"adapter.*Install peft"):
        load_source("model")


def test_processor_backend_does_not_depend_on_torchvision(saved_model, monkeypatch):
    from transformers.models.auto import image_processing_auto

    backends = []
    resolve_backend = image_processing_auto._resolve_backend
    monkeypatch.setattr(image_processing_auto, "is_torchvision_available", lambda: True)
    monkeypatch.setattr(
        image_processing_auto, "_resolve_backend", lambda *args: backends.append(resolve_backend(*args)) or backends[-1]
    )
    load_source(saved_model)
    assert backends == ["pil"]


def test_policy_must_agree_with_the_processor(saved_model):
    assert load_source(saved_model, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]).classes == ("a", "b", "c")
    with pytest.raises(InputError, match=r"model\.mean is .* own mean is \[0\.485, 0\.456, 0\.406\]"):
        load_source(saved_model, mean=0, std=1)
    with pytest.raises(InputError, match=r"model\.channels is bgr"):
        load_source(saved_model, channels="bgr")


def test_latest_mlflow_transformers_model_loads_with_its_processor(saved_model, tmp_path, monkeypatch):
    tracking_uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    pipeline = transformers.pipeline("image-segmentation", str(saved_model), device="cpu")
    mlflow.transformers.save_model(pipeline, "logged", pip_requirements=[])
    client = mlflow.MlflowClient(tracking_uri, tracking_uri)
    client.create_registered_model("segformer")
    client.create_model_version("segformer", str(tmp_path / "logged"))
    model = load_source("models:/segformer/Latest")
    assert model.source == "models:/segformer/1"
    assert model.pipeline.compute_input_size((100, 100)) == (32, 64)
    assert model.pipeline.mean == load_source(saved_model).pipeline.mean

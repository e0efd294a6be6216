"""Downloading models, baselines and earlier checks from MLflow."""

import atexit
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from segguard.errors import InputError
from segguard.results.report import REPORT_FILE, Report
from segguard.tracking.client import open_client

RESULTS_ARCHIVE = "results.zip"
RESULT_MEMBER_PATTERN = re.compile(r"results/[0-9a-f]+/[0-9a-f]+\.npz")  # other files there are the user's
LOGGED_MODEL_URI = re.compile(r"models:/(?P<model_id>m-[^/@]+)")
_REGISTERED_MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?P<separator>[/@])(?P<reference>[^/]+)")


def is_model_uri(name: str) -> bool:
    return name.startswith(("runs:/", "models:/"))


def is_run_reference(name: str) -> bool:
    return name.startswith("runs:/") or (bool(re.fullmatch("[0-9a-f]{32}", name)) and not Path(name).exists())


def resolve_model_uri(client: Any, uri: str) -> str:
    """Replace an alias, a stage or `latest` by the version number, and remove a trailing slash."""
    uri = uri.rstrip("/")
    if match := _REGISTERED_MODEL_URI.fullmatch(uri):
        return f"models:/{match['name']}/{_resolve_version(client, *match.groups())}"
    return uri


def download_model(uri: str, suffixes: Sequence[str]) -> tuple[Path, str]:
    """Return the model's local path, and its URI with any alias or stage replaced by the version."""
    with open_client(f"downloading {uri}", InputError) as client:
        from mlflow.artifacts import download_artifacts

        source = uri = resolve_model_uri(client, uri)
        if match := _REGISTERED_MODEL_URI.fullmatch(uri):
            source = client.get_model_version_download_uri(match["name"], match["reference"])
        elif match := LOGGED_MODEL_URI.fullmatch(uri):
            source = client.get_logged_model(match["model_id"]).artifact_location
        path = Path(
            download_artifacts(source, dst_path=str(_create_temporary_directory()), tracking_uri=client.tracking_uri)
        )
    if (path / "MLmodel").is_file() and "transformers" in yaml.safe_load((path / "MLmodel").read_text())["flavors"]:
        return _assemble_transformers_model(path, uri), uri
    if path.is_file() or (path / "config.json").is_file():
        return path, uri
    files = sorted(file for file in path.rglob("*") if file.suffix in suffixes)
    if len(files) != 1:
        raise InputError(
            f"{uri}: it contains {len(files)} model files, not one. Pass the file's URI, as in runs:/ID/model.pth."
        )
    return files[0], uri


def _assemble_transformers_model(path: Path, uri: str) -> Path:
    """Merge the directories in which `mlflow.transformers` stores a model, its processor and its adapter."""
    if not (path / "model" / "config.json").is_file():
        raise InputError(f"{uri}: it refers to a hub model and contains no weights. Pass the hub id as --model.")
    for component in (
        *path.glob("components/*processor"),
        *path.glob("components/feature_extractor"),
        *path.glob("peft"),
    ):
        shutil.copytree(component, path / "model", dirs_exist_ok=True)
    return path / "model"


def _resolve_version(client: Any, name: str, separator: str, reference: str) -> str:
    if separator == "@":
        return str(client.get_model_version_by_alias(name, reference).version)
    if reference.isdigit():
        return reference
    stages = None if reference.lower() == "latest" else [reference]
    versions = [int(version.version) for version in client.get_latest_versions(name, stages)]
    if not versions:
        cause = f"no version in the stage '{reference}'" if stages else "no version"
        raise InputError(
            f"models:/{name}/{reference}: this model has {cause}. Add one, or name a version or an @alias."
        )
    return str(max(versions))


def download_report(run: str) -> Report:
    with open_client(f"downloading the baseline {run}", InputError) as client:
        return Report.load(_download_artifact(client, run, REPORT_FILE, _create_temporary_directory()))


def download_run(run: str) -> Path:
    """Return a directory with the check's `report.json` and `results/`, as in its own output directory."""
    directory = _create_temporary_directory()
    with open_client(f"downloading the check {run}", InputError) as client:
        _download_artifact(client, run, REPORT_FILE, directory)
        archive = _download_artifact(client, run, RESULTS_ARCHIVE, directory)
        _extract_results(archive, directory)
    archive.unlink()
    return directory


def _download_artifact(client: Any, run: str, name: str, directory: Path) -> Path:
    run_id = run.removeprefix("runs:/").split("/")[0]
    if name not in (artifact.path for artifact in client.list_artifacts(run_id)):
        raise InputError(
            f"{run}: this run has no {name}. Pass a check's run, or upload its output directory with segguard upload."
        )
    return Path(client.download_artifacts(run_id, name, str(directory)))


def _extract_results(archive: Path, output_directory: Path) -> None:
    """Write nothing outside `results/`, and no more bytes than the archive has."""
    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
        is_compressed = sum(member.file_size for member in members) > archive.stat().st_size
        if is_compressed or not all(RESULT_MEMBER_PATTERN.fullmatch(member.filename) for member in members):
            raise ValueError(f"its {RESULTS_ARCHIVE} was not written by segguard.")
        zip_file.extractall(output_directory)


def _create_temporary_directory() -> Path:
    """Create a directory that is deleted when this process exits."""
    directory = tempfile.mkdtemp(prefix="segguard-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)

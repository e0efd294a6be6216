import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

import pytest

from segguard import InputError, install
from tests.support.paths import ROOT
from tests.support.processes import run_python

PINNED_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    result = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return next(directory.glob("*.whl"))


@pytest.fixture
def select_requirements(wheel_path):
    (distribution,) = Distribution.discover(path=[str(wheel_path)])
    return lambda installed, *extras: " ".join(install.select_requirements(distribution.requires, installed, extras))


def test_wheel_runs_outside_the_checkout(wheel_path, arguments):
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall("site")
    assert Path("site/segguard/demo/model.pth").stat().st_size < 2e6
    script = "import sys, segguard.cli as cli; print(cli.__file__); sys.exit(cli.run(sys.argv[1:]))"
    result = run_python("-c", script, *arguments(), env=os.environ | {"PYTHONPATH": f"site:{os.environ['PYTHONPATH']}"})
    assert result.returncode == 0 and "site/segguard" in result.stdout and Path("out/report.html").exists()
    result = run_python(
        "-c", script, "init", "--policy=driving", "--output=copy.yaml", env=os.environ | {"PYTHONPATH": "site"}
    )
    assert "site/segguard" in result.stdout
    assert Path("copy.yaml").read_bytes() == (ROOT / "policies/driving.yaml").read_bytes()


def test_installer_imports_without_any_dependency():
    """scripts/setup runs it in an empty environment."""
    result = run_python("-S", "-c", "import segguard.install")
    assert result.returncode == 0, result.stderr


def test_an_installed_mmcv_is_not_replaced(select_requirements):
    assert "mmcv-lite" in select_requirements([])
    assert "mmcv" not in select_requirements(["mmcv"]) and "mmsegmentation" in select_requirements(["mmcv"])
    assert "mm" not in select_requirements(["onedl-mmcv", "onedl-mmengine", "onedl-mmsegmentation"])


def test_extras_select_one_onnx_runtime(select_requirements):
    assert "onnx" not in select_requirements([])
    assert "onnxruntime>=1.32" in select_requirements([], "onnx") and ";" not in select_requirements([], "onnx")
    assert "onnxruntime>=1.32; (python_version < '3.15')" in select_requirements([], "test")
    gpu_requirements = select_requirements([], "test", "onnx-gpu")
    assert "onnxruntime-gpu[cuda,cudnn]" in gpu_requirements and "onnxruntime>" not in gpu_requirements


@pytest.mark.parametrize("extra", ["onnx", "onnx-gpu"])
def test_onnx_extras_are_rejected_on_python_3_15(extra):
    install.validate_extras([extra], (3, 14))
    install.validate_extras(["test", "transformers"], (3, 15))
    with pytest.raises(InputError, match=rf"'{extra}' needs Python 3\.14: .* no build for Python 3\.15"):
        install.validate_extras(["test", extra], (3, 15))


def test_an_unknown_extra_is_rejected_in_one_line(capsys):
    assert install.main(["onxx"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'onxx'" in line and "onnx-gpu" in line


def test_the_action_and_the_container_use_the_pinned_python():
    assert f'python-version: "{PINNED_VERSION}"' in (ROOT / "action.yml").read_text()
    assert f"FROM python:{PINNED_VERSION}-" in (ROOT / "Dockerfile").read_text()


# Runs `-c` code with a fixed version, copies itself for `-m venv`, and prints its version for any other module.
FAKE_PYTHON = """#!/bin/sh
{guard}
case "$1 $2" in
  "-c "*) exec {python} -S -c "import sys; sys.version_info = {version}; sys.executable = '$0'; $2" ;;
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  *) echo "{version} $2" ;;
esac
"""


def write_fake_python(path, version, guard=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FAKE_PYTHON.format(guard=guard, python=sys.executable, version=version))
    path.chmod(0o755)


def run_setup(**variables):
    """Run a copy of scripts/setup, with only the interpreters in ./bin on PATH."""
    shutil.copytree(ROOT / "scripts", "scripts")
    shutil.copy(ROOT / ".python-version", ".")
    for program in ("bash", "cp", "date", "dirname", "mkdir", "mv"):
        Path("bin", program).symlink_to(shutil.which(program))
    variables["PATH"] = str(Path("bin").absolute())
    return subprocess.run(["scripts/setup"], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("interpreters", "variables", "expected"),
    [
        ({"python3": (3, 15)}, {}, (3, 15)),
        ({"python3": (3, 15), "python3.14": (3, 14)}, {}, (3, 14)),
        ({"python3": (3, 11), "python3.15": (3, 15)}, {}, (3, 15)),
        ({"python3": (3, 15), "python3.14": (3, 14)}, {"PYTHON": "python3"}, (3, 15)),
    ],
)
def test_setup_selects_a_supported_python(interpreters, variables, expected):
    for name, version in interpreters.items():
        write_fake_python(f"bin/{name}", version)
    assert run_setup(**variables).stdout.endswith(f"{expected} segguard.install\n")


def test_setup_works_with_a_pyenv_shim_that_lacks_the_pinned_python():
    write_fake_python("real/python", (3, 15))
    shim = f'[ ! -e .python-version ] || exit 127; exec {Path("real/python").absolute()} "$@"'
    write_fake_python("bin/python3", (3, 15), guard=shim)
    assert run_setup().stdout.endswith("(3, 15) segguard.install\n")


def test_setup_rejects_an_old_python():
    write_fake_python("bin/python3", (3, 13))
    result = run_setup()
    assert result.returncode == 2 and "Python 3.14 or later" in result.stderr and not Path(".venv").exists()


@pytest.mark.parametrize(("version", "expected", "backup_count"), [((3, 11), (3, 14), 1), ((3, 15), (3, 15), 0)])
def test_setup_replaces_only_an_unsupported_venv(version, expected, backup_count):
    write_fake_python("bin/python3", (3, 14))
    write_fake_python(".venv/bin/python", version)
    assert run_setup().stdout.endswith(f"{expected} segguard.install\n")
    assert len(list(Path().glob(".venv-backup-*/bin/python"))) == backup_count


def test_setup_never_moves_a_custom_venv():
    write_fake_python("bin/python3", (3, 14))
    write_fake_python("custom/bin/python", (3, 11))
    result = run_setup(VENV="custom")
    assert result.returncode == 2 and "VENV=custom" in result.stderr and Path("custom/bin/python").exists()

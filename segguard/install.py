"""Install segguard's dependencies without replacing a working mmcv: `python -m segguard.install [EXTRA...]`.

A plain install would overwrite a compiled mmcv with mmcv-lite, since both own the `mmcv` directory. Run this after
`pip install --no-deps`. It uses the standard library only.
"""

import re
import subprocess
import sys
from collections.abc import Collection, Iterable
from importlib.metadata import distributions, metadata, requires, version

from segguard.errors import InputError

# A requirement is skipped when another distribution provides its import name.
ALTERNATIVE_DISTRIBUTIONS = {
    "mmcv-lite": {"mmcv", "mmcv-full", "onedl-mmcv"},
    "mmengine": {"mmengine-lite", "onedl-mmengine"},
    "mmsegmentation": {"onedl-mmsegmentation"},
    "onnxruntime": {"onnxruntime-gpu"},
    "opencv-python": {"opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless"},
}
ONNX_EXTRAS = ("onnx", "onnx-gpu")
MAX_ONNX_RUNTIME_PYTHON = (3, 14)
_EXTRA_MARKER = re.compile(r"(?:;| and) extra == ['\"](?P<extra>[\w-]+)['\"]$")


def validate_extras(extras: Iterable[str], python_version: tuple[int, int]) -> None:
    valid_extras = metadata("segguard").get_all("Provides-Extra", [])
    for extra in extras:
        if extra not in valid_extras:
            raise InputError(f"Unknown extra '{extra}'. The extras are: {', '.join(valid_extras)}.")
        if extra in ONNX_EXTRAS and python_version > MAX_ONNX_RUNTIME_PYTHON:
            raise InputError(
                f"The extra '{extra}' needs Python {_format_version(MAX_ONNX_RUNTIME_PYTHON)}: "
                f"ONNX Runtime has no build for Python {_format_version(python_version)}."
            )


def select_requirements(requirements: Iterable[str], installed: Collection[str], extras: Collection[str]) -> list[str]:
    """Return pip's arguments for the core requirements and `extras`. Markers other than `extra` are left to pip."""
    selected = []
    for requirement in requirements:
        marker = _EXTRA_MARKER.search(requirement)
        if marker is None or marker["extra"] in extras:
            selected.append(_EXTRA_MARKER.sub("", requirement))
    available = {*installed, *map(_parse_name, selected)}
    return [
        requirement
        for requirement in selected
        if available.isdisjoint(ALTERNATIVE_DISTRIBUTIONS.get(_parse_name(requirement), ()))
    ]


def _parse_name(requirement: str) -> str:
    return re.split(r"[^\w-]", requirement)[0]


def _format_version(python_version: tuple[int, int]) -> str:
    return ".".join(map(str, python_version))


def _run_pip_install(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=False).returncode


def main(extras: list[str]) -> int:
    try:
        validate_extras(extras, sys.version_info[:2])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    print(f"Installing into {sys.prefix}. The first run takes a few minutes.", file=sys.stderr)
    installed = {(distribution.name or "").lower().replace("_", "-") for distribution in distributions()}
    requirements = select_requirements(requires("segguard") or [], installed, extras)
    if "torch" in installed:  # compiled ops are built for one torch version, so pip must fail rather than replace it
        requirements.append(f"torch=={version('torch')}")
    if exit_code := _run_pip_install(*requirements):
        return exit_code
    # mmcv requires the desktop build of OpenCV, which does not import on a server without libGL.
    if subprocess.run([sys.executable, "-c", "import cv2"], capture_output=True, check=False).returncode:
        return _run_pip_install("--force-reinstall", "--no-deps", "opencv-python-headless")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The inputs of `segguard demo`: a bundled checkpoint, two policies and generated street scenes."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from segguard.demo.scenes import write_scenes
from segguard.results.output_directory import require_check_directory
from segguard.utils.files import hash_files, require_writable, write_file

BUNDLED_FILES = ("model.pth", "demo.yaml", "strict.yaml")
SCENE_COUNT = 8
# SHA-256 prefixes of BUNDLED_FILES in earlier releases. An unmodified copy may be replaced.
_RELEASED_HASH_PREFIXES = ("b53cf01ec9001f8f", "447c8eef4297d4a4", "6e7cf86bfa7a49c8")


def write_demo(output: Path) -> list[Path]:
    """Write the inputs under `output`, and return the paths of the model, the passing policy and the failing one."""
    with tempfile.TemporaryDirectory() as temporary_name:
        staging_directory = Path(temporary_name)
        write_scenes(staging_directory / "scenes", SCENE_COUNT)
        for name in BUNDLED_FILES:
            shutil.copyfile(Path(__file__).with_name(name), staging_directory / name)
        sources = {f"inputs/{path.relative_to(staging_directory)}": path for path in staging_directory.rglob("*.*")}
        require_check_directory(output)
        for name, source in sources.items():
            require_writable(output, name, partial(_is_unmodified_copy, source))
        for name, source in sources.items():
            write_file(output / name, source.read_bytes(), partial(_is_unmodified_copy, source))
    return [output / "inputs" / name for name in BUNDLED_FILES]


def _is_unmodified_copy(source: Path, existing: Path) -> bool:
    if source.name in BUNDLED_FILES:
        return hash_files(existing).startswith((hash_files(source), *_RELEASED_HASH_PREFIXES))
    try:  # by pixels, since Pillow's builds compress differently
        with Image.open(source) as expected, Image.open(existing) as actual:
            return np.array_equal(np.asarray(expected), np.asarray(actual))
    except UnidentifiedImageError:
        return False

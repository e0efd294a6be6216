"""Atomic writes that never replace a user's file, and the hashes that the stored formats share."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from segguard.errors import InputError
from segguard.utils.logging import is_url

Recognizer = Callable[[Path], bool]  # returns whether segguard wrote an existing file


def write_file(path: Path, content: bytes, recognizer: Recognizer | None = None) -> None:
    """Write `path` atomically. An existing file is replaced only if `recognizer` accepts it."""
    with _write_temporary_file(path, content) as temporary_path:
        if recognizer and _is_recognized(path, recognizer):
            temporary_path.replace(path)
        else:
            move_to_new_path(temporary_path, path)


def move_to_new_path(source: Path, path: Path) -> None:
    """Rename a file or directory to `path`, which must not exist, even if it was created a moment ago."""
    reserve_path = path.mkdir if source.is_dir() else path.touch
    try:
        reserve_path(exist_ok=False)
    except FileExistsError:
        raise _build_overwrite_error(path) from None
    source.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` unconditionally. Only for names that a user's file cannot have, such as a hash."""
    with _write_temporary_file(path, content) as temporary_path:
        temporary_path.replace(path)


@contextmanager
def _write_temporary_file(path: Path, content: bytes) -> Iterator[Path]:
    """Yield a complete file beside `path`, and delete it unless the block renames it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def require_new_path(path: Path) -> None:
    """Reject an existing `path` before any work is spent on its content."""
    require_local_path(path)
    if path.exists(follow_symlinks=False):
        raise InputError(f"{path}: it already exists. Remove it, or name another file with --output.")


def require_writable(directory: Path, name: str | Path, recognizer: Recognizer) -> None:
    """Reject `directory / name` in advance if `write_file` would, or if a symlink leads it out of `directory`."""
    require_real_directory(directory, Path(name).parent)
    path = directory / name
    if path.exists(follow_symlinks=False) and not _is_recognized(path, recognizer):
        raise _build_overwrite_error(path)


def require_real_directory(directory: Path, name: str | Path) -> None:
    """Reject a symlink or a file at any component of `name`. `directory` itself, which the user chose, may be one."""
    require_local_path(directory)
    for component in Path(name).parts:
        directory /= component
        if directory.is_symlink() or directory.is_file():
            raise _build_overwrite_error(directory)


def require_local_path(path: str | os.PathLike[str]) -> None:
    if is_url(os.fspath(path)):
        raise InputError(f"{os.fspath(path)} is a URL, but a local path is expected.")


def _is_recognized(path: Path, recognizer: Recognizer) -> bool:
    return path.is_file(follow_symlinks=False) and recognizer(path)


def _build_overwrite_error(path: Path) -> InputError:
    return InputError(
        f"{path}: segguard did not write this, and will not overwrite it. Move it, or choose another output path."
    )


def hash_values(*values: Any) -> str:
    """Hash JSON-like values, identically in every process and release."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_files(*paths: Path) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


def escape_directory_name(name: str) -> str:
    """Escape a user's name so that it is one path component, inside its parent, and distinct from other names."""
    if not name.strip("."):
        return name.replace(".", "%2E")
    return "".join(quote(character, safe="") if character in "/\\%\0" else character for character in name)

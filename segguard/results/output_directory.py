"""The output directory: its manifest, its lock, and the rotation and retention of earlier runs.

The manifest lists each file that segguard wrote, with its hash. Any other file belongs to the user and is never
replaced or deleted.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from segguard.errors import InputError
from segguard.results.report import REPORT_FILE, Report, is_report, read_verdict
from segguard.results.store import KEY_LENGTH, RESULTS_DIRECTORY, ResultStore, list_pattern_paths
from segguard.utils.files import hash_files, require_real_directory, require_writable, write_atomically, write_file

HTML_FILE, JUNIT_FILE, SUMMARY_FILE = RENDERED_FILES = ("report.html", "junit.xml", "summary.md")
PREVIOUS_FILE = "report.previous.json"
MANIFEST_FILE = "segguard-manifest.json"
LOCK_FILE = ".lock"
RETAINED_DIRECTORY = ".segguard-retained"
# Its subdirectories: the last complete run, and the last later run that a breach stopped early.
_COMPLETE_RUN, _STOPPED_RUN = "complete", "stopped-early"

# Release 0.1 wrote no manifest. These patterns identify its files, by name and by their first `_HEADER_BYTES`.
_HEADER_BYTES = 1 << 16
_LEGACY_HEADERS = {
    r"summary\.md": rb"\A## segguard, .*: (PASS|FAIL|ERROR)",
    r"report\.html": rb"<title>(PASS|FAIL|ERROR)[^<]* \(segguard\)</title>",
    r"compare\.json": rb'\A\{\s*"schema_version": \d+,\s*"policy"',
    r"compare\.md": rb"\A## segguard compares ",
    r"compare\.html": rb"<title>Comparison[^<]* \(segguard\)</title>",
    r"benchmark\.md": rb"\A# Benchmark: .*\n\n\d+ images?; ",
    r"(attacks|sweep|rewards|cloaking|classes)\.csv": rb"\AModel,(Attack|Noise on|Class),",
    r"(reverted|sparsity|epsilon)-\d+\.csv": rb"\ALine,",
    r"(classes|reverted|sparsity|epsilon)-\d+\.svg": rb'class="segguard-chart"|</dc:format>\s*</cc:Work>',
}


class Manifest(BaseModel):
    """The SHA-256 of each output file, by name.

    The manifest is written before the file. It keeps the hash of the content that is being replaced, so it is valid
    even if the process is killed between the two writes.
    """

    files: dict[str, list[str]]


def write_output(directory: Path, name: str, content: bytes) -> None:
    """Write `directory / name` atomically, and list it in the manifest."""
    manifest = read_manifest(directory)
    is_replaceable = partial(_is_output, manifest)
    require_writable(directory, name, is_replaceable)
    path = directory / name
    previous_hashes = [hash_files(path)] if path.exists() else []
    manifest.files[name] = [hashlib.sha256(content).hexdigest(), *previous_hashes]
    write_file(directory / MANIFEST_FILE, manifest.model_dump_json(indent=1).encode(), _is_manifest)
    write_file(path, content, is_replaceable)


def write_report(report: Report, directory: Path) -> None:
    write_output(directory, REPORT_FILE, report.to_json())


def read_manifest(directory: Path) -> Manifest:
    """Read the directory's manifest or, if it has none, list the files that release 0.1 wrote there."""
    require_writable(directory, MANIFEST_FILE, _is_manifest)
    if (directory / MANIFEST_FILE).exists():
        return Manifest.model_validate_json((directory / MANIFEST_FILE).read_bytes())
    paths = (path for path in directory.glob("*") if path.is_file(follow_symlinks=False))
    return Manifest(files={path.name: [hash_files(path)] for path in paths if _is_legacy_output(path)})


def require_writable_outputs(directory: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if `write_output` would reject one of `names`."""
    with _translate_errors(directory):
        is_replaceable = partial(_is_output, read_manifest(directory))
        for name in names:
            require_writable(directory, name, is_replaceable)


def require_check_directory(output: Path, subdirectory: str = "") -> None:
    """Reject a directory in which a check would replace a user's file, or delete files through a symlink."""
    require_real_directory(output, subdirectory)
    directory = output / subdirectory
    require_writable_outputs(directory, (REPORT_FILE, PREVIOUS_FILE, *RENDERED_FILES, LOCK_FILE))
    round_directories = directory.glob(f"{RESULTS_DIRECTORY}/{'?' * KEY_LENGTH}")
    for name in (
        RESULTS_DIRECTORY,
        RETAINED_DIRECTORY,
        *(str(path.relative_to(directory)) for path in round_directories),
    ):
        require_real_directory(directory, name)


@contextmanager
def lock_output_directory(output: Path) -> Iterator[None]:
    """Lock the directory for one check. A rejected directory is not modified."""
    require_check_directory(output)
    lock = FileLock(output / LOCK_FILE, blocking=False)
    with _translate_errors(output):
        output.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def rotate_report(output: Path) -> None:
    """Rename the previous run's report, so that it is not mistaken for this run's. This needs no free disk space."""
    for name in RENDERED_FILES:
        (output / name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        if read_verdict(output / REPORT_FILE) != "error":
            (output / REPORT_FILE).replace(output / PREVIOUS_FILE)


def invalidate_report(report: Report, output: Path) -> None:
    """Delete the files that contain a verdict, then save the error `report` unless the disk is full."""
    with suppress(OSError, InputError):
        manifest = read_manifest(output)
        for path in (output / name for name in (REPORT_FILE, *RENDERED_FILES)):
            if path.is_file(follow_symlinks=False) and _is_output(manifest, path):
                path.unlink()
        report.save(output)


def retain_previous_run(output: Path) -> None:
    """Copy the run of `report.previous.json`, unless it is already retained.

    A check deletes stored results before it knows whether it will finish. Without this copy, an interrupted check
    would lose the perturbations that `--transfer-from` carries from one run to the next.
    """
    try:
        report = Report.load(output / PREVIOUS_FILE)
    except InputError:  # the file is missing, or has a later format
        return
    directory = output / RETAINED_DIRECTORY / (_COMPLETE_RUN if report.is_complete else _STOPPED_RUN)
    if directory in find_retained_runs(output) and Report.load(directory).run.id == report.run.id:
        return
    _delete_run(directory)
    source, destination = ResultStore(output), ResultStore(directory)
    for round_ in report.rounds:
        for image in report.images:
            if source.contains(round_.key, image.key):
                path = destination.get_entry(round_.key, image.key).path
                path.parent.mkdir(parents=True, exist_ok=True)
                source.get_entry(round_.key, image.key).path.copy(path)
        for path in list_pattern_paths(source.get_round_directory(round_.key)):
            write_atomically(destination.get_round_directory(round_.key) / path.name, path.read_bytes())
    report.save(directory)  # last, because it marks the copy as usable


def find_retained_runs(output: Path) -> list[Path]:
    """Return the retained runs' directories, each of which has the layout of an output directory."""
    directories = (output / RETAINED_DIRECTORY / name for name in (_COMPLETE_RUN, _STOPPED_RUN))
    return [directory for directory in directories if (directory / REPORT_FILE).exists()]


def delete_retained_runs(output: Path) -> None:
    for directory in find_retained_runs(output):
        _delete_run(directory)
    shutil.rmtree(output / RETAINED_DIRECTORY, ignore_errors=True)


def _delete_run(directory: Path) -> None:
    (directory / REPORT_FILE).unlink(missing_ok=True)  # first, so that a partly deleted copy is never used
    shutil.rmtree(directory, ignore_errors=True)


def _is_output(manifest: Manifest, path: Path) -> bool:
    """Return whether segguard wrote the existing file at `path`."""
    if path.name == LOCK_FILE:
        return path.stat().st_size == 0  # acquiring the lock truncates the file
    if path.name in (REPORT_FILE, PREVIOUS_FILE):
        return is_report(path)  # `Report.save` and rotation write these too
    return path.name in manifest.files and hash_files(path) in manifest.files[path.name]


def _is_manifest(path: Path) -> bool:
    try:
        Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        return False
    return True


def _is_legacy_output(path: Path) -> bool:
    if path.name == JUNIT_FILE:
        return _is_legacy_junit(path)
    for name_pattern, header_pattern in _LEGACY_HEADERS.items():
        if re.fullmatch(name_pattern, path.name):
            with path.open("rb") as file:
                return re.search(header_pattern, file.read(_HEADER_BYTES)) is not None
    return False


def _is_legacy_junit(path: Path) -> bool:
    """A file into which other test suites were merged belongs to the user."""
    try:
        suites = ElementTree.parse(path).getroot()
    except ElementTree.ParseError, ValueError, LookupError:  # the last two: an unsupported encoding
        return False
    return len(suites) == 1 and suites[0].get("name", "").startswith("segguard.")


@contextmanager
def _translate_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise InputError(f"{directory}: another check has locked this directory. Use a separate --output.") from None
    except OSError as error:
        raise InputError(f"{directory}: cannot write there: {error.strerror}. Choose another --output.") from None

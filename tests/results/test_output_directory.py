"""No user file is overwritten, and no user text is interpreted as a command by a CI service."""

import io
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import segguard
from segguard import Report
from segguard.demo import write_demo
from segguard.errors import InputError
from segguard.reporting import console, tables
from segguard.results.output_directory import lock_output_directory, read_manifest, rotate_report, write_output
from segguard.utils.files import move_to_new_path
from segguard.utils.logging import create_escaping_stream
from tests.support import toys
from tests.support.paths import ROOT

CI_COMMAND = re.compile(r"(^|\r)\s*::|##\w*\[", re.MULTILINE)
INVALID_CHECK_ARGUMENTS = ["check", "--model", "m.pth", "--policy", "mistyped.yaml", "--output", "out"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("junit.xml", "<testsuites><testsuite name='pytest'/></testsuites>"),
        ("junit.xml", "<testsuites><testsuite name='segguard.a'/><testsuite name='pytest'/></testsuites>"),
        ("junit.xml", "<?xml version='1.0' encoding='shift_jis'?><testsuites/>"),
        ("junit.xml", ""),
        ("summary.md", "## segguard, my notes"),
        ("report.html", "<!doctype html><title>Coverage of segguard</title>"),
        ("report.json", '{"schema_version": 1, "verdict": "error"}'),
        pytest.param("report.json", "[" * 100_000, id="deep"),
        ("report.previous.json", "{}"),
        (".lock", "mine"),
        ("segguard-manifest.json", "{}"),
    ],
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_user_file_is_rejected_and_not_modified(name, content, after_a_run, command):
    Path("out").mkdir()
    if after_a_run:
        command(*INVALID_CHECK_ARGUMENTS)
    Path("out", name).write_text(content)
    before = read_files("out")
    code, printed = command(*INVALID_CHECK_ARGUMENTS)
    assert code == 2 and f"{name}: segguard did not write this" in printed and read_files("out") == before


def test_directory_without_a_manifest_is_migrated():
    shutil.copytree(ROOT / "tests/fixtures/stored/format-1/check", "out")
    shutil.copytree(ROOT / "tests/fixtures/stored/format-1/views", "out", dirs_exist_ok=True)
    verdict = Report.load("out").verdict
    with lock_output_directory(Path("out")):
        rotate_report(Path("out"))
    assert Report.load("out/report.previous.json").verdict == verdict and not Path("out/junit.xml").exists()


def test_manifest_identifies_outputs_by_hash_not_by_heading():
    directory = Path("out")
    directory.mkdir()
    (directory / "compare.md").write_text("## segguard compares two models")  # from a release without manifests
    for name in ("summary.md", "summary.md", "compare.md"):
        write_output(directory, name, b"any heading")
    assert read_manifest(directory).files.keys() == {"summary.md", "compare.md"}
    (directory / "summary.md").write_text("## segguard, policy: PASS, and the user's notes")
    original_files = read_files(directory)
    with pytest.raises(InputError, match="did not write"):
        write_output(directory, "summary.md", b"new")
    assert read_files(directory) == original_files


def test_output_is_replaceable_after_a_failed_write(monkeypatch):
    write_output(Path("out"), "summary.md", b"first")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(os, "fsync", Mock(side_effect=[None, OSError("disk full")]))  # after the manifest
        write_output(Path("out"), "summary.md", b"second")
    write_output(Path("out"), "summary.md", b"third")
    assert Path("out/summary.md").read_bytes() == b"third"


@pytest.mark.parametrize("name", ["demo.yaml", "scenes/images/street_00.png"])
def test_the_demo_keeps_an_edited_input(name, demo):
    shutil.copytree(demo[0].parent, "out/inputs")
    write_demo(Path("out"))
    Path("out/inputs", name).write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        write_demo(Path("out"))
    assert Path("out/inputs", name).read_text() == "mine"


@pytest.mark.parametrize("name", ["benchmark.md", "classes.csv", "sparsity-1.csv", "classes-1.svg", "toy/junit.xml"])
def test_benchmark_rejects_a_user_file_before_it_runs(name, arguments, command):
    arguments()
    Path("out/toy").mkdir(parents=True)
    Path("out", name).write_text("mine")
    code, printed = command("benchmark", "--model", "toy.pt", "--policy", "policy.yaml", "--output", "out")
    assert code == 2 and "did not write" in printed and read_files("out") == {Path("out", name): b"mine"}


@given(st.lists(st.lists(st.sampled_from([*":#[ \t\n\r\xa0a", "::", "##", "vso"])).map("".join)))
def test_no_sequence_of_writes_emits_a_ci_command(chunks):
    written = io.StringIO()
    stream = create_escaping_stream(written)
    for chunk in chunks:
        stream.write(chunk)
    assert not CI_COMMAND.search(written.getvalue()) and written.getvalue().replace("\\", "") == "".join(chunks)


def test_wrapped_table_cells_emit_no_ci_command(capsys):
    console.print_table(tables.Table(["Class"], [["::error::a"], ["long " * 47 + "::error::b"], ["##vso[task.c]"]]))
    printed = capsys.readouterr().out
    assert printed.count("error::") == 2 and not CI_COMMAND.search(printed)


@pytest.mark.parametrize("text", ["a\n::error::b", "a\r ::error::b", "##[error]b"])
def test_error_messages_emit_no_ci_command(text, command):
    for command_arguments in (["replay", text], ["schema", text]):
        code, printed = command(*command_arguments)
        assert code == 2 and "error" in printed and not CI_COMMAND.search(printed)


@pytest.mark.parametrize("name", ["results", f"results/{'0' * 32}", ".segguard-retained"])
def test_symlinked_result_directory_is_rejected(name, command):
    shutil.copytree(ROOT / "tests/fixtures/stored/format-1/check", "other")
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).symlink_to(Path("other/results").resolve())
    original_files = read_files("other")
    code, printed = command(*INVALID_CHECK_ARGUMENTS)
    assert code == 2 and f"{name}: segguard did not write" in printed and read_files("other") == original_files


@pytest.mark.parametrize("name", ["summary.md", "report.json", "new.yaml"])
def test_file_saved_during_a_command_is_not_replaced(name, arguments, command):
    check_arguments = arguments(attacks=["noise"], queries=2)
    is_init = name == "new.yaml"
    path = Path(name) if is_init else Path("out", name)
    init_arguments = [
        "init",
        "--model=toy.pt",
        "--factory=tests.support.toys:VulnerableModel",
        "--classes=sky,road,person",
        "--mean=0,0,0",
    ]
    init_arguments += ["--std=1,1,1", f"--data={toys.write_scenes(Path('data'))}", f"--output={name}"]

    def save_file(*_):
        path.write_text("user content")

    with torch.nn.modules.module.register_module_forward_hook(save_file):
        code, printed = command(*(init_arguments if is_init else check_arguments))
    assert code == 2 and "did not write" in printed and path.read_text() == "user content"


@pytest.mark.parametrize("create_source", [Path.mkdir, Path.touch])
@pytest.mark.parametrize("create_destination", [Path.mkdir, Path.touch, lambda path: path.symlink_to("missing")])
def test_move_rejects_every_existing_destination(create_source, create_destination):
    create_source(Path("source"))
    create_destination(Path("destination"))
    with pytest.raises(InputError, match="will not overwrite"):
        move_to_new_path(Path("source"), Path("destination"))
    move_to_new_path(Path("source"), Path("new"))
    assert Path("new").exists() and not Path("source").exists()


def test_replay_replaces_only_its_unedited_images(check):
    data = toys.write_scenes(Path("data").resolve())
    original_data = read_files(data)

    def replay(**options):
        segguard.replay("out", model=toys.VulnerableModel(), device="cpu", **options)

    exports = []
    for seed in range(2):
        check(toys.VulnerableModel(), toys.make_policy(data, ["noise"], queries=2, seed=seed))
        replay(save_worst="saved", save_images="saved")
        exports.append(read_files("saved"))
    assert exports[0].keys() == exports[1].keys() and exports[0] != exports[1]

    Image.new("RGB", (48, 40)).save("saved/s/2.png")
    Path("saved/s/0.png").unlink()
    Path("linked_file/s").mkdir(parents=True)
    Path("linked_file/s/1.png").symlink_to(data / "labels/1.png")
    Path("linked_directory").mkdir()
    Path("linked_directory/s").symlink_to(Path("out").resolve())
    Path("linked_data").symlink_to(data)
    original_exports = read_files("saved")
    for directory in ("saved", "linked_file", "linked_directory", "linked_data", "data", "data/images/new"):
        with pytest.raises(InputError, match=r"did not write|inside the data set"):
            replay(save_worst=directory)
    assert read_files(data) == original_data and read_files("saved") == original_exports

"""Writing a report keeps users' files and removes stale outputs."""

import errno
import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpstudy as gs
from gpstudy.reporting import figures
from gpstudy.reporting.document import Figure, Image, Report, Section
from gpstudy.reporting.outputs import MANIFEST_FILE, OutputDirectory
from gpstudy.reporting.redaction import redact_paths, redact_source_paths


@pytest.fixture(autouse=True)
def _stub_figures(monkeypatch):
    monkeypatch.setattr(figures, "render_svg", lambda name: f"<svg>{name}</svg>".encode())


def make_report(name):
    figure = Figure("A caption.", [Image("", lambda: name)])
    return Report(name, "A headline.", [Section(name, name, [figure])])


def read_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_FILE]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["report.html", "report.md", "figures/a-1.svg"])
@pytest.mark.parametrize("edited", [False, True])
def test_user_file_is_replaced_only_with_overwrite(tmp_path, name, edited):
    markdown = name != "report.html"
    (tmp_path / "figures").mkdir()
    if edited:
        make_report("a").save(tmp_path, markdown)
    with (tmp_path / name).open("a") as file:
        file.write("mine")
    before = read_files(tmp_path)
    with pytest.raises(gs.InputError, match="--overwrite"):
        make_report("a").save(tmp_path, markdown)
    assert read_files(tmp_path) == before
    make_report("a").save(tmp_path, markdown, overwrite=True)
    assert b"mine" not in (tmp_path / name).read_bytes()


def test_copied_directory_is_tracked_and_only_stale_outputs_are_removed(tmp_path):
    make_report("a").save(tmp_path / "first")
    make_report("a").save(tmp_path / "first", markdown=True)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert read_files(copy).keys() == {"report.html", "report.md", "figures/a-1.svg"}
    shutil.copy(copy / "figures/a-1.svg", copy / "figures/kept.svg")
    (copy / "predictions.csv").write_text("mine")
    make_report("b").save(copy, markdown=True, overwrite=True)
    user_files = {"figures/kept.svg", "predictions.csv"}
    assert read_files(copy).keys() == {"report.md", "figures/b-1.svg", *user_files}
    make_report("c").save(copy)
    assert read_files(copy).keys() == {"report.html", *user_files}


def test_directory_without_manifest_needs_overwrite_once(tmp_path):
    make_report("a").save(tmp_path)
    (tmp_path / MANIFEST_FILE).unlink()
    with pytest.raises(gs.InputError, match="--overwrite"):
        make_report("b").save(tmp_path)
    make_report("b").save(tmp_path, overwrite=True)
    assert "<h1>c</h1>" in make_report("c").save(tmp_path).read_text()


def test_manifest_records_the_checksum_and_command_of_each_file(tmp_path):
    make_report("a").write_html(OutputDirectory(tmp_path, "fit"), {"predictions.csv": b"1"})
    entries = json.loads((tmp_path / MANIFEST_FILE).read_text())["files"]
    recorded = {entry["path"]: (entry["sha256"], entry["command"]) for entry in entries}
    assert recorded == {
        name: (hashlib.sha256(content).hexdigest(), "fit")
        for name, content in read_files(tmp_path).items()
    }


@pytest.mark.parametrize("text", ["", "<<<<<<< HEAD", "[]", '{"format_version": 2, "files": []}'])
def test_invalid_manifest_needs_overwrite(tmp_path, text):
    (tmp_path / MANIFEST_FILE).write_text(text)
    with pytest.raises(gs.InputError, match="not a valid manifest"):
        make_report("a").save(tmp_path)
    make_report("a").save(tmp_path, overwrite=True)
    assert make_report("b").save(tmp_path).exists()


def test_manifest_entry_outside_the_directory_is_ignored(tmp_path):
    make_report("a").save(tmp_path / "out", markdown=True)
    (tmp_path / "out/figures/a-1.svg").rename(tmp_path / "a-1.svg")
    manifest = tmp_path / "out" / MANIFEST_FILE
    manifest.write_text(manifest.read_text().replace("figures/", "../"))
    make_report("b").save(tmp_path / "out", overwrite=True)
    assert (tmp_path / "a-1.svg").exists()


def test_companion_of_a_deleted_page_is_kept(tmp_path):
    directory = OutputDirectory(tmp_path, "fit")
    make_report("a").write_html(directory, {"predictions.csv": b"1"}).unlink()
    make_report("b").write_html(directory, {})
    make_report("c").write_html(directory, {})
    assert (tmp_path / "predictions.csv").read_bytes() == b"1"


def test_every_file_is_tracked_after_a_crash_at_any_step(tmp_path, monkeypatch):
    expected = read_files(make_report("c").save(tmp_path / "expected", markdown=True).parent)

    def fail_at(step, counter, operation):
        def run_operation(path, *arguments, **options):
            if next(counter) == step:
                raise KeyboardInterrupt
            return operation(path, *arguments, **options)

        return run_operation

    for step in range(6):  # Two manifests, two removals, the page and its figure.
        output_directory, counter = tmp_path / str(step), itertools.count()
        make_report("a").save(output_directory)
        make_report("a").save(output_directory, markdown=True)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", fail_at(step, counter, Path.replace))
            patch.setattr(Path, "unlink", fail_at(step, counter, Path.unlink))
            with pytest.raises(KeyboardInterrupt):
                make_report("b").save(output_directory, markdown=True)
        make_report("c").save(output_directory, markdown=True)
        assert read_files(output_directory) == expected


@pytest.mark.parametrize("overwrite", [False, True])
def test_figures_symlink_is_refused_and_its_target_is_unchanged(tmp_path, overwrite):
    output_directory, target = tmp_path / "out", tmp_path / "target"
    make_report("a").save(output_directory, markdown=True)
    (output_directory / "figures").rename(target)
    (output_directory / "figures").symlink_to(target)
    before = read_files(target)
    with pytest.raises(gs.InputError, match="figures must be a directory, but is a symbolic link"):
        make_report("b").save(output_directory, markdown=True, overwrite=overwrite)
    make_report("b").save(
        output_directory, overwrite=overwrite
    )  # HTML alone does not use figures/.
    assert read_files(target) == before


def test_symlink_needs_overwrite_and_its_target_is_unchanged(tmp_path):
    target = make_report("a").save(tmp_path / "elsewhere")
    before = target.read_bytes()
    (tmp_path / "report.html").symlink_to(target)
    with pytest.raises(gs.InputError, match="--overwrite"):
        make_report("b").save(tmp_path)
    make_report("b").save(tmp_path, overwrite=True)
    assert target.read_bytes() == before


def test_permissions_are_kept(tmp_path):
    make_report("a").save(tmp_path, markdown=True).chmod(0o640)
    (tmp_path / "figures/a-1.svg").chmod(0o600)
    assert make_report("a").save(tmp_path, markdown=True).stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "figures/a-1.svg").stat().st_mode & 0o777 == 0o600


def test_full_disk_changes_no_file(tmp_path, monkeypatch):
    make_report("a").save(tmp_path, markdown=True)
    before, written = read_files(tmp_path), []

    def fsync(descriptor):
        if written:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"b-1\.svg"):
        make_report("b").save(tmp_path, markdown=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: gs.run(3),
        lambda: gs.run(out=3),
        lambda: gs.run(seed="1"),
        lambda: gs.run(workers="2"),
        lambda: gs.run(scheduler=8786),
        lambda: gs.run(overwrite="no"),
        lambda: gs.load(None),
        lambda: gs.report("results.nc"),
        lambda: make_report("a").save(None),
        lambda: make_report("a").save("\0"),
        lambda: make_report("a").save("out", markdown="report.md"),
    ],
)
def test_argument_of_the_wrong_type_raises_input_error(call):
    with pytest.raises(gs.InputError):
        call()


@given(
    directories=st.lists(
        st.sampled_from(["ann", "My Data", ".cache", "é-1.2", "a (old)"]), min_size=1
    ),
    root=st.sampled_from(["/", "C:\\", "C:/"]),
    message=st.sampled_from(["No file {}", "No file: '{}'", "bad (name = {})", '"{}" is bad']),
)
def test_redaction_keeps_only_the_file_name(directories, root, message):
    path = root + root[-1].join([*directories, "data.csv"])
    assert redact_paths(message.format(path)) == message.format("…/data.csv")


def test_redaction_keeps_text_without_absolute_paths():
    code = 'a = x /n/ 2 + f("/" + b + "/", p/"c"/d/"e", "data/x.csv", "https://example.org/a/b")'
    assert redact_source_paths(code) == code
    prose = "σ²/ρ² is 1/2, and/or a / b / c in data/x.csv"
    assert redact_paths(prose) == prose

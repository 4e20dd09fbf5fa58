"""Missing-value words, line breaks and labels in files that Arrow parses."""

import pytest

import gpstudy as gs
from gpstudy.tables import arrow_reader, cells


def write_rows(path, replaced_rows):
    rows = {index: f"{index / 8},site {index % 3},{index * index}.5" for index in range(300)}
    path.write_text("\n".join(["a,site,y", *(rows | replaced_rows).values()]) + "\n")
    return path


def summarize_table(path, monkeypatch, head_bytes, **options):
    monkeypatch.setattr(cells, "HEAD_BYTES", head_bytes)
    table = gs.read_table(path, "y", categories=True, **options)
    return table.X.tolist(), table.y.tolist(), table.cells["site"].to_dict(), table.describe()


@pytest.mark.parametrize("word", ["NA", "NaN", "nan", "None", "NULL", "#N/A", "?"])
def test_missing_value_words_are_parsed_in_one_pass(tmp_path, monkeypatch, word):
    rows = {3: f"{word},site 1,2", 250: f"{word},{word},{word}", 260: ",,", 270: f"1,{word},2"}
    path = write_rows(tmp_path / "t.csv", rows | {280: f"1,site 1,{word}"})
    expected = summarize_table(path, monkeypatch, 10**6, missing="?")
    passes, read_batches = [], arrow_reader._read_batches
    monkeypatch.setattr(
        arrow_reader, "_read_batches", lambda *args: passes.append(args) or read_batches(*args)
    )
    assert summarize_table(path, monkeypatch, 400, missing="?") == expected
    assert len(passes) == 1


def test_row_of_only_missing_value_words_counts_as_left_out(tmp_path, monkeypatch):
    path = tmp_path / "t.csv"
    path.write_text("a,y\n" + "".join(f"{i}.5,{i % 7}\n" for i in range(300)) + "NA,NA\n,\n1,2\n")
    monkeypatch.setattr(cells, "HEAD_BYTES", 400)
    table = gs.read_table(path, "y")
    assert table.left_out == 1
    assert table.skipped_rows == [303]


@pytest.mark.parametrize("segment_bytes", range(100, 124, 3))
def test_quoted_line_break_at_any_segment_boundary_is_one_cell(
    tmp_path, monkeypatch, segment_bytes
):
    path = write_rows(tmp_path / "t.csv", {250: '1,"' + "b\n" * 30 + 'c",4'})
    expected = summarize_table(path, monkeypatch, 10**6)
    monkeypatch.setattr(arrow_reader, "_SEGMENT_BYTES", segment_bytes)
    assert summarize_table(path, monkeypatch, 400) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_every_row_is_read_once_across_segments(tmp_path, monkeypatch, encoding, line_ending):
    path = write_rows(tmp_path / "t.csv", {1: "1,café,2", 200: "1,café,2", 250: ",,"})
    path.write_bytes(path.read_text().rstrip().replace("\n", line_ending).encode(encoding))
    expected = summarize_table(path, monkeypatch, 10**6)
    monkeypatch.setattr(arrow_reader, "_SEGMENT_BYTES", 61)
    monkeypatch.setattr(cells, "_make_cells", lambda *_: pytest.fail("the reference path ran"))
    assert summarize_table(path, monkeypatch, 400) == expected


def test_labels_are_normalized_with_or_without_ascii_spelling(tmp_path):
    rows = {5: "1,site  1,2", 6: "1,ｓite\u00a01,2", 7: "1,site\t2,2"}
    table = gs.read_table(write_rows(tmp_path / "t.csv", rows), "y", categories=True)
    assert table.levels["site"] == ["site 0", "site 1", "site 2"]
    assert table.X[5:8, 1].tolist() == [1, 1, 2]

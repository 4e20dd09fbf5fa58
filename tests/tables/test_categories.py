import pytest

import gpstudy as gs


def read_labels(tmp_path, cells, **options):
    path = tmp_path / "table.csv"
    rows = [f"{cell},{row % 7},{row * row % 11}" for row, cell in enumerate(cells)]
    path.write_text("\n".join(["a,b,y", *rows]))
    return gs.read_table(path, "y", **{"categories": True} | options)


def test_text_is_a_category_and_missing_labels_drop_their_rows(tmp_path):
    table = read_labels(
        tmp_path, ["red", " red", "none", "NA", "dark  red", "dark red", "", "3", "red"]
    )
    assert list(table.frame.a) == ["red", "red", "none", "dark red", "dark red", "3", "red"]
    assert table.left_out == 2
    assert "a (a category)" in table.describe()


@pytest.mark.parametrize(
    ("cells", "inputs", "note"),
    [
        ([f"id{row}" for row in range(19)] + ["id0"], ["b"], "identifier"),
        (["spilt", "spilt", "late", *[""] * 7], ["b"], "empty in most rows"),
        (["Male", "Male", "male", "Female"] * 3, ["a", "b"], "'male' was read as 'Male'"),
        (["10 mg", "20 mg"] * 4, ["a", "b"], "a category"),
    ],
)
def test_description_states_how_a_text_column_was_used(tmp_path, cells, inputs, note):
    table = read_labels(tmp_path, cells)
    assert table.inputs == inputs
    assert table.left_out == 0
    assert note in table.describe()


@pytest.mark.parametrize(
    "cells",
    [
        ["1.5", "2.o", "3", "4"],
        ["0", "1", "l", "0", "1"],
        ["1.5", "2.5", "n.d.", "n.d.", "n.d."],
        ["#DIV/0!", "#DIV/0!", "2"],
        [f"{row}.5 kg" for row in range(20)],
        [f"${row % 15}" for row in range(40)],
        ["2024-01-01", "2024-01-02", "soon"],
    ],
)
def test_numbers_and_dates_with_a_typo_are_rejected(tmp_path, cells):
    with pytest.raises(gs.InputError, match="row"):
        read_labels(tmp_path, cells)


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["Süd", "Süd", "Su\u0308d", "SÜD", "Süd.", "Ｓüd", "West"], ["Süd", "West"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["AABB", "AaBb", "aabb"], ["AABB", "AaBb", "aabb"]),
    ],
)
def test_spellings_merge_into_one_level_but_codes_stay_distinct(tmp_path, cells, levels):
    assert read_labels(tmp_path, cells * 2).levels["a"] == levels


def test_text_is_rejected_unless_categories_are_requested(tmp_path):
    with pytest.raises(gs.InputError, match="is text"):
        read_labels(tmp_path, ["red", "blue"] * 3, categories=False)
    assert read_labels(tmp_path, ["1", "2"] * 3, categories=["A"]).levels == {"a": ["1", "2"]}


def test_role_columns_are_read_and_validated(tmp_path):
    table = read_labels(tmp_path, ["u", "v", "", "u"], group="a", time="b")
    assert table.inputs == ["b"]
    assert list(table.groups) == [0, 1, 0]
    assert list(table.time) == [0, 1, 3]
    with pytest.raises(gs.InputError, match=r"row 2.*above 0"):
        read_labels(tmp_path, [1, 2, 3], noise="b")

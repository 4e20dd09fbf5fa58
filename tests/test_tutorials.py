"""The README and the tutorials run from top to bottom, and show their real output.

A `toml` block is saved under the name in its first line. A `python` block is run, and so are the
`gpstudy` lines of an `sh` block. A `text` block holds what the block before it printed.
GPSTUDY_UPDATE_DOCS=1 rewrites those blocks, and the figures, in place of comparing them.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from gpstudy.reporting.document import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/tutorials/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"([-−]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)")


def outputs_match(actual, expected):
    """Return whether the words are equal and the numbers close, ignoring spacing."""
    actual_parts, expected_parts = split_numbers(actual), split_numbers(expected)
    if actual_parts[::2] != expected_parts[::2]:
        return False
    return all(map(numbers_match, actual_parts[1::2], expected_parts[1::2]))


def split_numbers(text):
    """Split `text` into alternating words and numbers, with spacing and table rules collapsed."""
    return NUMBER.split(" ".join(re.sub("─+", "─", text).split()))


def numbers_match(*texts):
    """Allow for another machine rounding the last digit differently, or tuning 1% apart."""
    actual, expected = (float(text.replace("−", "-").replace(",", "")) for text in texts)
    decimal_count = max(len(text.partition(".")[2]) for text in texts)
    last_digit = 10.0**-decimal_count if decimal_count else 0
    return abs(actual - expected) <= max(1.5 * last_digit, 0.01 * abs(expected))


def run_commands(cli, script):
    printed = ""
    for line in re.findall(r"^gpstudy (.*)", script, re.MULTILINE):
        result = cli(*shlex.split(line, comments=True))
        assert result.status == (1 if "FAIL: " in result.out else 0), result.err
        printed += result.out
    return printed


@pytest.mark.end_to_end
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_shows_actual_output(page, cli, capsys, monkeypatch, stub_svg_rendering):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(Image, "render_pdf", lambda image: b"%PDF")
    Path("examples").symlink_to(ROOT / "examples")
    namespace, printed, updating = {}, "", os.environ.get("GPSTUDY_UPDATE_DOCS")

    def run_block(block):
        nonlocal printed
        language, code = block.groups()
        if language == "toml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code, "utf-8")
        elif language == "python":
            exec(code, namespace)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = run_commands(cli, code)
        elif updating:
            lines = "\n".join(line.rstrip() for line in printed.splitlines()).strip("\n")
            return f"```text\n{lines}\n```"
        else:
            assert outputs_match(printed, code), f"{page.name} shows\n{code}\nbut prints\n{printed}"
        return block[0]

    text = BLOCK.sub(run_block, page.read_text("utf-8"))
    if updating:
        page.write_text(text, "utf-8")
        for figure in Path().glob("*.png"):
            shutil.copy(figure, page.parent)
    for figure in re.findall(r"!\[.*?\]\((.*?)\)", text):
        assert (page.parent / figure).exists()
        assert page.name == "README.md" or Path(figure).exists(), f"the page does not draw {figure}"


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("pass   3 of  −0.73", True),
        ("pass 3 of −0.70", False),
        ("pass 3 of 0.72", False),
        ("pass 4 of −0.72", False),
        ("fail 3 of −0.72", False),
        ("pass 3 of", False),
    ],
)
def test_outputs_match_ignores_only_rounding_and_spacing(printed, expected):
    assert outputs_match(printed, "pass 3 of −0.72") == expected

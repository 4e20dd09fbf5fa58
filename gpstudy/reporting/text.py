"""Formatting numbers, and escaping users' text for each output format."""

import math
import re
import unicodedata

from gpstudy.reporting.exhibits import Cell, Estimate

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that no terminal or parser interprets them."""
    return "".join(
        repr(c)[1:-1] if c != "\n" and unicodedata.category(c) in ("Cc", "Cs") else c for c in text
    )


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally."""
    return re.sub(
        r"([\\`*_\[\]<>|$&#~])", r"\\\1", escape_control_characters(text).replace("\n", " ")
    )


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def format_power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_SUPERSCRIPTS)


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, with a power of ten if very large or small."""
    if not math.isfinite(value):
        return "–" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if value == 0:
        return "0"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -6 <= int(exponent) < 7:
        return f"{value:,.{max(0, digits - 1 - int(exponent))}f}".replace("-", "−")
    return f"{mantissa}×{format_power_of_ten(int(exponent))}".replace("-", "−")


def format_to_precision(value: float, error: float) -> str:
    """Format `value` to the second digit of its Monte Carlo `error`, or else to four digits."""
    if not (error > 0 and math.isfinite(error) and math.isfinite(value) and value):
        return format_number(value, 4)
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return format_number(value, min(digits, 12)) if digits > 0 else "0"


def format_cell(cell: Cell) -> str:
    match cell:
        case Estimate(value=value, mcse=mcse):
            return format_to_precision(value, mcse) + (
                f" ± {format_number(mcse, 2)}" if mcse > 0 else ""
            )
        case int():
            return f"{cell:,}"
        case float():
            return format_number(cell)
    return escape_control_characters(cell)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_decimals(value: float, digits: int = 3) -> str:
    """Format `value` with a fixed number of decimal `digits`."""
    return f"{value:z.{digits}f}".replace("-", "−")

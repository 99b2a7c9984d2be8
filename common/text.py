"""Text formatting and splitting, and the escaping of spreadsheet formulas in CSV output."""

import re

# Text that a spreadsheet would evaluate. The syntax is valid for both `re` and polars.
FORMULA_PATTERN = r"^(?:[\t\r]|\s*[=+\-@＝＋－＠])"


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if re.match(FORMULA_PATTERN, text) else text


def split_list(raw_value: str) -> list[str]:
    """Split `raw_value` at whitespace, commas and semicolons."""
    return re.findall(r"[^\s,;]+", raw_value)


def format_count(count: int, noun: str) -> str:
    """Format as "1 flow" or "1,200 flows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_key_values(lines: list[tuple[str, str]]) -> str:
    """Format (heading, value) pairs as two aligned columns. Consecutive equal headings are shown once."""
    width = max(len(heading) for heading, _ in lines) + 2
    previous_headings = ["", *(heading for heading, _ in lines)]
    return "\n".join(
        f"{'' if heading == previous_heading else heading:{width}}{line}"
        for (heading, line), previous_heading in zip(lines, previous_headings, strict=False)
    )

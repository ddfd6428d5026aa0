"""Printing a table as Markdown, and putting it in the manual in place of the one with the same headings."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_TABLE = re.compile(r"^(\| .* \|)\n(?:\|---)+\|\n(?:\|.*\|\n)*", re.MULTILINE)


def row_text(cells: list[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    """Callers spell `headings` out, so that a test can find each table's place in the manual without running them."""
    if ragged := [row for row in rows if len(row) != len(headings)]:
        raise ValueError(f"the row {ragged[0]} does not fit the headings {headings}")
    print(row_text(headings), "|---" * len(headings) + "|", *map(row_text, rows), "", sep="\n", flush=True)


def tables_in(text: str) -> list[tuple[str, str]]:
    """(the line of headings, the whole table)."""
    return [(found[1], found[0]) for found in _TABLE.finditer(text)]


def pages(docs: Path) -> list[Path]:
    return [docs / "benchmarks.md", *sorted(docs.glob("benchmarks/*.md"))]


def write_tables(printed: str, docs: Path) -> list[str]:
    """Returns the headings of the tables that were left out, because the pages have no such table, or several."""
    homeless = []
    for headings, table in tables_in(printed):
        texts = {page: page.read_text(encoding="utf-8") for page in pages(docs)}
        match [(page, old) for page, text in texts.items() for key, old in tables_in(text) if key == headings]:
            case [(page, old)]:
                page.write_text(texts[page].replace(old, table), encoding="utf-8")
            case _:
                homeless.append(headings)
    return homeless

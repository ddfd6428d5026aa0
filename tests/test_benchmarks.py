"""Each table that a benchmark prints has one place in the manual, and `--write` puts it there."""

import ast
import re
from collections import Counter

import pytest

from benchmarks import __main__ as runner
from benchmarks.tables import DOCS, pages, print_table, row_text, tables_in, write_tables
from tests.support import ROOT

PAGE = "# Speed\n\n| Job | ms |\n|---|---|\n| old | 1 |\n\nProse.\n\n| Job | GB |\n|---|---|\n| kept | 2 |\n"


def printed_headings(name):
    tree = ast.parse((ROOT / f"benchmarks/{name}.py").read_text(encoding="utf-8"))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "print_table"]
    return [row_text(ast.literal_eval(call.args[0])) for call in calls]


def test_every_benchmark_is_run():
    printing = {path.stem for path in ROOT.glob("benchmarks/*.py") if printed_headings(path.stem)}
    assert printing == {*runner.RUNS, "fingerprints"}


def test_each_table_stands_once_in_a_section_that_names_its_benchmark():
    sources = [(headings, name) for name in runner.RUNS for headings in printed_headings(name)]
    texts, homes = [page.read_text(encoding="utf-8") for page in pages(DOCS)], []
    for section in (section for text in texts for section in re.split(r"^#+ ", text, flags=re.MULTILINE)):
        named = set(re.findall(r"`python -m benchmarks[ .](\w+)`", section))
        for headings, _ in tables_in(section) if named else ():
            homes.append((headings, next((name for name in named if (headings, name) in sources), None)))
    assert Counter(homes) == Counter(sources)
    counts = Counter(headings for text in texts for headings, _ in tables_in(text))
    assert [headings for headings, _ in sources if counts[headings] > 1] == []


@pytest.fixture
def page(tmp_path):
    (tmp_path / "benchmarks.md").write_text(PAGE, encoding="utf-8")
    return tmp_path / "benchmarks.md"


def test_a_table_replaces_only_the_one_with_its_headings(page, capsys):
    print_table(["Job", "ms"], [["new", "3"], [r"\1", ""]])
    print_table(["Job", "watts"], [["lost", "4"]])
    assert write_tables(capsys.readouterr().out, page.parent) == ["| Job | watts |"]
    assert page.read_text(encoding="utf-8") == PAGE.replace("| old | 1 |", "| new | 3 |\n| \\1 | |")


def test_a_table_with_two_places_replaces_neither(page):
    page.write_text(f"{PAGE}\n{PAGE}", encoding="utf-8")
    assert write_tables("| Job | ms |\n|---|---|\n| new | 3 |\n", page.parent) == ["| Job | ms |"]
    assert "new" not in page.read_text(encoding="utf-8")


def test_a_run_goes_on_after_a_failure_and_names_what_is_unfinished(page, monkeypatch, capsys):
    monkeypatch.setattr(runner, "DOCS", page.parent)
    monkeypatch.chdir(ROOT)
    assert runner.main(["size", "machine", "--write"]) == 1
    out, err = capsys.readouterr()
    assert re.match(r"## machine, \d+ seconds\n\n\| Machine \|", out)
    assert "size has no folder of photos" in err
    assert "exactly one table headed | Machine |" in err

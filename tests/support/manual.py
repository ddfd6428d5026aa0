"""Reads the manual's pages: their code blocks, commands, headings and links."""

import re
import shlex
from typing import NamedTuple

from tests.support import ROOT

PAGES = ["README.md", *(page.relative_to(ROOT).as_posix() for page in sorted(ROOT.glob("docs/**/*.md")))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        """A block whose first line is a comment such as `# npu.yaml` is a file for the reader to save."""
        found = re.match(r"# ([\w-]+\.(?:py|yaml))\n", self.text)
        return found and found[1]

    def commands(self):
        """Each command's words, and the exit status that its comment gives, or 0."""
        for line in self.text.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                status = re.search(r"# exit status (\d)", line)
                yield words, int(status[1]) if status else 0


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(*found) for found in _FENCED.findall(text_of(page))]


def prose(page):
    return _FENCED.sub("", text_of(page))


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

"""What people call the columns that hold an image and its class."""

import re
from collections.abc import Sequence

# Headings without case, spaces or punctuation. Where a file has several, the earliest here wins.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile"),
    *("image", "imagename", "img", "imageid"),
)
INDEX_HEADINGS = ("classindex", "classidx", "classid", "labelindex", "labelidx", "labelid")
LABEL_HEADINGS = (
    *INDEX_HEADINGS,
    *("label", "labels", "truelabel", "class", "classname", "labelname", "target", "category"),
)


def headings(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]

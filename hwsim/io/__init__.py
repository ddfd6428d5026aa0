"""Reading text, tables and arrays, and writing files safely. Libraries are imported when a file first needs them."""

import os

StrPath = str | os.PathLike[str]

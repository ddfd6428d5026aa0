"""YAML as we read and write it: within limits, with errors by line."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import yaml

from hwsim.errors import HwsimError, first_line

MAX_DEPTH = 16
MAX_EXPANDED = 2_000_000
"""Characters, with each alias counted as all that it stands for."""


class Loader(yaml.SafeLoader):
    """Refuses repeated keys, and leaves numbers as text: YAML 1.1 would read 016 as 14 and 1e-3 as a name."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text.replace("\xa0", " "))
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """The characters and the levels of each finished node."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        too_deep = f"values are nested more than {MAX_DEPTH} deep"
        if self._depth >= MAX_DEPTH:
            raise _refusal(too_deep, event)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._extent(node)
        elif node not in self._extents:
            raise _refusal(f"*{event.anchor} stands inside what it names", event)
        characters, levels = self._extents[node]
        if self._depth + levels > MAX_DEPTH:
            raise _refusal(too_deep, event)
        if characters > MAX_EXPANDED:
            raise _refusal(f"with each *name written out, it passes the limit of {MAX_EXPANDED:,} characters", event)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        parts = node.value if isinstance(node, yaml.SequenceNode) else [x for pair in node.value for x in pair]
        extents = [self._extents[part] for part in parts]
        return 1 + sum(characters for characters, _ in extents), 1 + max((levels for _, levels in extents), default=0)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a name", key)
            if key.value in seen:
                raise _refusal(f"'{key.value}' is set twice", key)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|none|)$", re.I), [*"~nN", ""])


def _refusal(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


@contextmanager
def parsing(failure: type[HwsimError]) -> Iterator[None]:
    """Around all use of a `Loader`. Whatever is wrong with the text becomes a `failure`."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, f"{error.problem}"
        if "alias" in f"{error.context} {problem}":
            problem += "; put a pattern that starts with * in quotes"
        elif "'\\t'" in problem:
            problem = "YAML takes spaces, not tabs"
        raise failure(f"line {mark.line + 1 if mark else 1}: {problem}") from error
    except Exception as error:  # A tag such as !!int, or an escape such as \U, can raise any kind.
        raise failure(f"not valid YAML: {first_line(error)}") from error


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> Any:
        is_flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)


_Dumper.add_representer(list, _Dumper.represent_list)
# `Loader` reads these as null, so text that is spelt like them needs quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(null|none)$", re.I), [*"nN"])


def as_yaml(document: Mapping[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)

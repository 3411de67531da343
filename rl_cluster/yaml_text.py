"""YAML 1.2 to plain values and back, quickly enough for a job that holds a large grid of numbers."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.nodes import ScalarNode

from rl_cluster.errors import JobError

MAX_DEPTH = 32
LARGE_BYTES = 10_000  # From this size on, libyaml saves more time than its import takes.
LONGEST_SIMPLE_KEY = 200  # YAML wants `?` before a key of over 1024 bytes.
_USUAL_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_NOT_FINITE = {"inf": ".inf", "-inf": "-.inf", "nan": ".nan"}
_BARE_TEXT = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)$)[A-Za-z/][\w./-]*(:[\w./-]+)*", re.ASCII)


class _Constructor(SafeConstructor):
    def construct_number(self, node: Any) -> float:
        # `1e6` is how people write a million, and their code may need it to be an int.
        number = self.construct_yaml_float(node)
        return int(number) if "." not in node.value and number.is_integer() and abs(number) < 2**53 else number

    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


_Constructor.add_constructor("!tuple", _Constructor.construct_tuple)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_number)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def _parser() -> YAML:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    return parser


def parse(text: str | bytes, source: str) -> Any:
    if len(text) >= LARGE_BYTES:
        with contextlib.suppress(Exception):  # The full parser reads what is unusual, and explains what is wrong.
            return parse_simple(text)
    try:
        return _parser().load(text)
    except DuplicateKeyError as error:
        key = str(error.problem).split('"')[1]
        raise JobError(f"{source}, line {error.problem_mark.line + 1}: the key {key!r} is given twice") from None
    except RecursionError:
        raise JobError(f"{source} nests deeper than {MAX_DEPTH} levels") from None
    except Exception as error:  # A wrong tag or directive raises whatever the parser's code happens to.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise JobError(f"{place}: not valid YAML: {' '.join(str(problem).split())}{advice(text)}") from None


def parse_simple(text: str | bytes) -> Any:
    """Reads mappings, lists, tuples and scalars by libyaml, tens of times faster, and raises on anything else."""
    import yaml

    loader, parser = yaml.CBaseLoader(text), _parser()

    @functools.cache
    def unquoted(word: str) -> Any:
        if number := _USUAL_NUMBER.fullmatch(word):
            return float(word) if number[1] else int(word)
        tag = parser.resolver.resolve(ScalarNode, word, (True, False))
        return parser.constructor.construct_document(ScalarNode(tag, word))

    def values() -> Iterator[Any]:
        while not isinstance(event := loader.get_event(), yaml.CollectionEndEvent | yaml.DocumentEndEvent):
            if isinstance(event, yaml.ScalarEvent) and not event.tag:
                yield event.value if event.style else unquoted(event.value)
            elif isinstance(event, yaml.SequenceStartEvent) and event.tag in (None, "!tuple"):
                yield (tuple if event.tag else list)(values())
            elif isinstance(event, yaml.MappingStartEvent) and not event.tag:
                items = list(values())
                mapping = dict(zip(items[::2], items[1::2], strict=True))
                if 2 * len(mapping) < len(items):
                    raise ValueError("a key is given twice")
                yield mapping
            else:
                raise ValueError("an alias or a tag")

    _, document = loader.get_event(), loader.get_event()
    (value,) = values()
    if getattr(document, "version", None) or not loader.check_event(yaml.StreamEndEvent):
        raise ValueError("a directive, or several documents")
    return value


def advice(text: str | bytes) -> str:
    """A hint about likely causes of a YAML error that are hard to see in an editor."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    if re.search(rb"[\[{,][^\n'\"]*\$\{", content):
        return '. Between brackets or braces, text with a variable needs quotes, as in {key: "${NAME}"}'
    if isinstance(text, str):
        return ""
    if "\N{NO-BREAK SPACE}".encode() in text:
        return ". The file has no-break spaces, as pasted text often does; replace them with spaces"
    return ". Save it as UTF-8, and indent with spaces"


def dump(mapping: dict[Any, Any], indent: str = "") -> str:
    """A line for each key, and for each row of a table.

    ruamel.yaml's own writer takes seconds over a large grid, and changes some text, such as that with U+0085.
    """
    lines = []
    for key, value in mapping.items():
        start = indent + _key(key, f"\n{indent}")
        if isinstance(value, dict) and value:
            lines.append(f"{start}\n{dump(value, indent + '  ')}")
        elif isinstance(value, list) and any(isinstance(item, dict | list | tuple) for item in value):
            lines += [f"{start}\n", *(f"{indent}- {_inline(item)}\n" for item in value)]
        else:
            lines.append(f"{start} {_inline(value)}\n")
    return "".join(lines)


def _key(key: Any, gap: str) -> str:
    text = _inline(key)
    return f"{text}:" if len(text) <= LONGEST_SIMPLE_KEY else f"? {text}{gap}:"


def _inline(value: Any) -> str:
    if isinstance(value, str):
        return value if _BARE_TEXT.fullmatch(value) else '"' + re.sub(r'[^ -~]|["\\]', _escape, value) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key, ' ')} {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "!tuple " * isinstance(value, tuple) + f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, float):
        # With a point, so that readers of YAML 1.1 take 1e-05 for a number too.
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)) if math.isfinite(value) else _NOT_FINITE[repr(value)]
    return "null" if value is None else str(value).lower()


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable():
        return f"\\{character}" if character in '"\\' else character
    return character.encode("unicode_escape").decode()

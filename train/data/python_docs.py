"""Text that every Python installation has: its language reference and its docstrings."""

import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# The value of data.train that stands for this text.
NAME = "python-docs"

_DOCSTRING = re.compile(r'(?:\A(?:#.*\n|\n)*|:\n\s+)r?"""((?s:.*?))"""')
_NOT_DOCUMENTATION = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_PROSE_WORD = re.compile(r"[A-Za-z]+[.,]?")


def json_lines() -> bytes:
    """Returns one document for each topic and module, as JSON Lines.

    A paragraph occurs once, so none is both trained on and held out.
    """
    seen: set[str] = set()
    lines = []
    for text in _texts():
        paragraphs = []
        for words in map(str.split, re.split(r"\n\s*\n", text)):
            is_prose = sum(map(bool, map(_PROSE_WORD.fullmatch, words))) > 0.7 * len(words)
            if is_prose and (paragraph := " ".join(words)) not in seen:
                seen.add(paragraph)
                paragraphs.append(paragraph)
        if paragraphs:
            lines.append(json.dumps({"text": "\n".join(paragraphs)}) + "\n")
    return "".join(lines).encode()


def _texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    for entry in sorted(Path(sysconfig.get_path("stdlib")).iterdir()):
        if entry.name in _NOT_DOCUMENTATION:
            continue
        for path in sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]:
            if path.suffix == ".py" and _NOT_DOCUMENTATION.isdisjoint(path.parts[-3:-1]):
                yield "\n\n".join(_DOCSTRING.findall(path.read_text("utf-8", errors="ignore")))

"""From a file to plain data: JSON, YAML, or a record's page saved as text."""

import io
import json
import math
import re
from pathlib import Path
from typing import Any

from tailfuse._core import Error
from tailfuse.records import pages
from tailfuse.records.text import brief

LARGEST_FILE = 32 << 20
LARGEST_YAML = 4 << 20
_DEEPEST = 32
_MOST_VALUES = 1_000_000
_TOO_DEEP = f"is nested more than {_DEEPEST} levels deep"


def _to_dict(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise Error("a key is not text")
        if key in found:
            raise Error(f"the key {brief(key)!r} appears twice in one object")
        found[key] = value
    return found


def _whole(text: str) -> float:
    return int(text) if len(text) < 20 else float(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_to_dict, parse_int=_whole)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        if rest.startswith(("#", "//", "/*")):
            fault = "JSON has no comments"
        elif error.msg == "Extra data":
            fault = "more text follows the JSON"
        elif "\n" in rest or rest.endswith("}"):
            fault = f"the JSON is malformed ({error.msg})"
        else:
            fault = f"the JSON is cut short ({error.msg})"
        raise Error(f"line {error.lineno}: {fault}") from error


def _yaml(text: str) -> Any:
    if len(text) > LARGEST_YAML:
        raise Error(f"is too large: a record in YAML may hold at most {LARGEST_YAML >> 20} MiB")
    from tailfuse.records import yaml_data

    return yaml_data.load(text, _to_dict)


def _parse(text: str, suffix: str) -> tuple[Any, str]:
    """The suffix names the format. Any other file is a page, whose prose is optional."""
    if suffix == ".json":
        return _json(text), ""
    if suffix in (".yaml", ".yml"):
        return _yaml(text), ""
    record, prose = pages.split(text)
    data = _json(record) if re.match(r'\s*\{\s*"', record) else _yaml(record)
    if prose.strip() and not (isinstance(data, dict) and "run" in data):
        raise Error("is a page, but holds no {run, protocol, environment} record")
    return data, prose


def _require_plain(data: Any) -> None:
    """Refuse what has no canonical form, and what YAML's aliases have made endless."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(data, ())]
    count = 0
    while pending:
        value, path = pending.pop()
        fault = None
        if isinstance(value, dict | list):
            if (count := count + len(value)) > _MOST_VALUES:
                raise Error(f"is too large: it holds more than {_MOST_VALUES} values")
            if len(path) > _DEEPEST:
                raise Error(_TOO_DEEP)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(item, (*path, key)) for key, item in items]
        elif value is None:
            fault = "is null; leave an unknown value out"
        elif isinstance(value, float) and not math.isfinite(value):
            fault = "is not a finite number"
        elif isinstance(value, int) and abs(value) >= 2**53:
            fault = "is too large an integer"
        elif not isinstance(value, str | int | float):
            fault = "has a YAML type that JSON lacks"
        if any(isinstance(x, str) and not _is_unicode(x) for x in (value, *path[-1:])):
            fault = "is not valid Unicode"
        if fault:
            raise Error(f"{field_name(path)}: {fault}")


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def field_name(path: Any) -> str:
    parts = (f"[{key}]" if isinstance(key, int) else f".{brief(key, 60)}" for key in path)
    return "".join(parts).removeprefix(".")


def read(path: Path) -> tuple[dict[str, Any], str]:
    """Return the data, and the text around it if the file is a page."""
    with path.open("rb") as file:
        raw = file.read(LARGEST_FILE + 1)
    try:
        if len(raw) > LARGEST_FILE:
            raise Error(f"is too large: a record may hold at most {LARGEST_FILE >> 20} MiB")
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
        if not text.strip():
            raise Error("is empty")
        data, page = _parse(text, path.suffix.lower())
        if not isinstance(data, dict):
            raise Error("holds neither a bundle nor a {run, protocol, environment} record")
        _require_plain(data)
    except UnicodeDecodeError as error:
        raise Error(f"{path}: byte {error.start}: not UTF-8 or UTF-16 text, or cut short") from None
    except RecursionError:
        raise Error(f"{path}: {_TOO_DEEP}") from None
    except Error as error:
        raise Error(f"{path}: {error}") from error
    return data, page

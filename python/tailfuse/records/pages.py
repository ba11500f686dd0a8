"""Telling the record in a page that was saved as text from the prose around it.

No digest covers that prose. So it must be the registry's, and hold no data.
"""

import re

from tailfuse._core import Error
from tailfuse.records.text import brief

# A title alone, or all down to the record's heading and its buttons.
_HEADER = re.compile(
    r"\s*+\w.*+\s*\n(?=\{)|(?s:.*?)^[ \t]*Canonical manifest(?:\s*(?:Show|Hide) manifest)*", re.M
)
_FOOTER = re.compile(r"(?:^|(?<=\})[ \t]*)Cite this record", re.M)
_FIELD = (
    "(?:runs?|protocol|environment|projects|operations|workloads|implementations"
    "|apiVersion|kind|metadata|spec)"
)
_DATA = re.compile(rf"""[{{}}]\s*$|["']{_FIELD}["']\s*:|^[-# \t]*{_FIELD}:(?:$| [\[{{&*])""", re.M)


def split(text: str) -> tuple[str, str]:
    """Return the record and the prose. Each keeps its line numbers, for the sake of errors."""
    start = header.end() if (header := _HEADER.match(text)) else 0
    end = footer.start() if (footer := _FOOTER.search(text, start)) else len(text)
    prose = text[:start] + "\n" * text.count("\n", start, end) + text[end:]
    if data := _DATA.search(prose):
        number = prose.count("\n", 0, data.start())
        line = brief(text.split("\n")[number], 40)
        fault = "belongs to another record; save each in a file of its own"
        raise Error(f"line {number + 1}: {line!r} {fault}")
    return "\n" * text.count("\n", 0, start) + text[start:end], prose

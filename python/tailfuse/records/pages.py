"""What may stand around the record in a page that was saved as text.

That text is prose, which no digest covers. So it must be the registry's, and hold no data.
"""

import re

from tailfuse._core import Error
from tailfuse.records.text import brief

# A page prints its record from the start of a line.
JSON_RECORD = re.compile(r'^[ \t]*(\{)\s*"(?:run|protocol|environment)"\s*:', re.M)
YAML_RECORD = re.compile(r"^(?:(?:run|protocol|environment):\n(?:(?: .*)?\n)*)+", re.M)

_HEADING = re.compile(r"^[ \t]*Canonical manifest", re.M)
_BUTTONS = re.compile(r"(?:\s*(?:Show|Hide) manifest)*\s*")
_TITLE = re.compile(r"\s*\w.*+\s*")
_FOOTER = "Cite this record"
_FIELD = (
    "(?:runs?|protocol|environment|projects|operations|workloads|implementations"
    "|apiVersion|kind|metadata|spec)"
)
_DATA = re.compile(rf"""[{{}}]\s*$|["']{_FIELD}["']\s*:|^[-# \t]*{_FIELD}:(?:$| [\[{{&*])""", re.M)


def leads_to_record(head: str, *, may_be_title: bool) -> bool:
    """It ends in the record's heading, or is the page's title alone."""
    if _DATA.search(head):
        return False
    if heading := _HEADING.search(head):
        return bool(_BUTTONS.fullmatch(head, heading.end()))
    return may_be_title and bool(_TITLE.fullmatch(head))


def around(text: str, start: int, end: int) -> str:
    """The page without its record, after which only the page's footer may come."""
    tail = text[end:].lstrip()
    if _HEADING.search(tail) or JSON_RECORD.search(tail):
        raise Error("holds more than one record; save each in a file of its own")
    data = _DATA.search(tail)
    if tail.startswith(_FOOTER) and data:
        tail = tail[data.start() :].lstrip()
    elif tail.startswith(_FOOTER) or not tail:
        return text[:start] + text[end:]
    line = text.count("\n", 0, len(text) - len(tail)) + 1
    raise Error(f"line {line}: more text follows the record: {brief(tail.splitlines()[0], 40)!r}")

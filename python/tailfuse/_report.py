"""What `tailfuse.explain` returns."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_SUMMARY_LINES = 10
_SUMMARY_KINDS = 3  # Of fallbacks. More are shown where there is little advice.
_SUMMARY_MODULES = 2
_LISTED_MODULES = 8
_INDEX = re.compile(r"(?<=\.)\d+(?![^.])|^\d+(?=\.)")


class Origin(NamedTuple):
    """The part of a model that a region or a fallback stands for."""

    modules: Sequence[str] = ()  # As `named_modules` spells them, in the order that they run.
    ops: int = 0
    contractions: int = 0
    elements: int = 0  # That a fallback reads and writes, by which the summary ranks it.


@dataclass
class _Kind:
    """The fallbacks that share an op and a reason."""

    op: str
    why: str
    origins: list[Origin] = field(default_factory=list)

    def text(self, most_modules: int) -> str:
        count = f"{len(self.origins)} times" * (len(self.origins) > 1)
        modules = _listed((name for x in self.origins for name in x.modules), most_modules)
        notes = ", ".join(filter(None, (count, modules and f"in {modules}")))
        return f"{self.op}: {self.why}" + f" ({notes})" * bool(notes)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _listed(modules: Iterable[str], most: int) -> str:
    """Names that differ only in the index of a layer become one, with a star for that."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(filter(None, modules)):
        alike.setdefault(_INDEX.sub("*", name), []).append(name)
    names = [pattern if own[1:] else own[0] for pattern, own in alike.items()]
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _span(modules: Sequence[str]) -> str:
    named = list(filter(None, modules))
    return " to ".join(dict.fromkeys(named[:1] + named[-1:]))


class Report:
    """How a model runs. Print it for a summary, and then the fallbacks and each region's plan."""

    def __init__(self) -> None:
        self._regions: list[str] = []
        self._fallbacks: list[tuple[str, str]] = []
        # By position in those lists. Only `explain` finds these.
        self._region_origins: dict[int, Origin] = {}
        self._fallback_origins: dict[int, Origin] = {}
        self._small_regions: set[int] = set()  # Those that eager runs, except under `strict`.
        self._advice: list[str] = []

    @property
    def fallback_ops(self) -> list[str]:
        """The ATen ops left to PyTorch, views aside, once for each use."""
        return [op for op, _ in self._fallbacks]

    @property
    def summary(self) -> str:
        """What is fused, what falls back and why, and what to change, in at most ten lines."""
        advice = [f"to change: {each}" for each in self._advice or ["nothing"]]
        advice = advice[: _SUMMARY_LINES - 2 - _SUMMARY_KINDS]
        kinds = self._kinds()
        shown = kinds[: _SUMMARY_LINES - 2 - len(advice)]
        left = f"falls back: {counted(len(self._fallbacks), 'op') if kinds else 'nothing'}"
        if len(shown) < len(kinds):
            left += f" of {len(kinds)} kinds, of which these touch the most data"
        lines = [f"  {kind.text(_SUMMARY_MODULES)}" for kind in shown]
        return "\n".join([self._fused(), left, *lines, *advice])

    def __str__(self) -> str:
        fallbacks = [f"left to PyTorch: {kind.text(_LISTED_MODULES)}" for kind in self._kinds()]
        parts = self.summary, "\n".join(fallbacks), "\n".join(self._region_texts())
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _fused(self) -> str:
        if not self._regions:
            return "fused: nothing, as no region runs in tailfuse"
        regions = counted(len(self._regions), "region")
        if not (origins := self._region_origins.values()):
            return f"fused: {regions}"
        text = f"fused: {counted(sum(x.ops for x in origins), 'op')} in {regions}"
        if layers := sum(x.contractions for x in origins):
            text += f", with {counted(layers, 'convolution')} or linear layer{'s' * (layers > 1)}"
        span = _span([name for x in origins for name in x.modules])
        text += f" ({span})" * bool(span)
        if small := len(self._small_regions):
            text += f", but for {counted(small, 'region')} too small to pay, which eager runs"
        return text

    def _kinds(self) -> list[_Kind]:
        kinds: dict[tuple[str, str], _Kind] = {}
        for i, (op, why) in enumerate(self._fallbacks):
            kind = kinds.setdefault((op, why), _Kind(op, why))
            kind.origins.append(self._fallback_origins.get(i, Origin()))
        return sorted(kinds.values(), key=lambda kind: -sum(x.elements for x in kind.origins))

    def _region_texts(self) -> Iterable[str]:
        first_with: dict[str, int] = {}
        for i, text in enumerate(self._regions):
            span = _span(self._region_origins.get(i, Origin()).modules)
            yield f"region {i + 1}" + f": {span}" * bool(span)
            if i in self._small_regions:
                yield "  It is too small to pay, so this plan runs only under `strict`."
            if (first := first_with.setdefault(text, i)) < i:
                yield f"  as region {first + 1}"
            else:
                yield textwrap.indent(text.rstrip(), "  ")

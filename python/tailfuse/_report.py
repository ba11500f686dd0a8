"""What `tailfuse.explain` returns."""

import textwrap


class Report:
    """How a model runs. Print it for the regions, rewrites, tiles, FLOPs, bytes and fallbacks."""

    def __init__(self) -> None:
        self._regions: list[str] = []
        self._fallbacks: list[tuple[str, str]] = []

    @property
    def fallback_ops(self) -> list[str]:
        """The ATen ops left to PyTorch, views aside, once for each use."""
        return [op for op, _ in self._fallbacks]

    def __str__(self) -> str:
        lines = [
            f"region {number}\n{textwrap.indent(text.rstrip(), '  ')}"
            for number, text in enumerate(self._regions, 1)
        ] or ["no region runs in tailfuse"]
        lines += [f"left to PyTorch: {op}: {why}" for op, why in self._fallbacks]
        return "\n".join(lines)

    __repr__ = __str__

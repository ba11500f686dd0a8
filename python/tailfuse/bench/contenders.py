"""Who can enter a benchmark, and what each needs."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tailfuse import _extras
from tailfuse._core import Error


@dataclass(frozen=True)
class Contender:
    name: str
    engine: str
    packages: tuple[str, ...] = ()  # The last is the one whose version counts.
    frozen: bool = False
    path: str | None = None  # Of the file that defines ModelNew.
    widened: bool = False  # It runs a problem of 16 bits in float32.

    @property
    def is_ours(self) -> bool:
        return self.engine == "tailfuse"


TAILFUSE = Contender("tailfuse", "tailfuse")
FROZEN = Contender("tailfuse-frozen", "tailfuse", frozen=True)
_INDUCTOR = Contender("inductor", "inductor", ("torch",))
_INDUCTOR_FROZEN = Contender("inductor-frozen", "inductor", ("torch",), frozen=True)
_EXPORTER = ("torch", "onnxscript")
PEERS = {
    "eager": [Contender("eager", "eager", ("torch",))],
    "inductor": [_INDUCTOR, _INDUCTOR_FROZEN],
    "inductor-default": [_INDUCTOR],
    "inductor-frozen": [_INDUCTOR_FROZEN],
    "onnxruntime": [Contender("onnxruntime", "onnxruntime", (*_EXPORTER, "onnxruntime"))],
    "openvino": [Contender("openvino", "openvino", (*_EXPORTER, "openvino"))],
    "tailfuse-float32": [Contender("tailfuse-float32", "tailfuse", widened=True)],
}
_ON_CPU_ONLY = ("onnxruntime", "openvino")


def require(packages: Sequence[str], who: str) -> None:
    _extras.require("torch" if set(packages) == {"torch"} else "peers", packages, who)


def is_model_file(word: str) -> bool:
    return word.lower().endswith(".py")


def from_file(path: str, name: str = "ModelNew") -> Contender:
    return Contender(name, "model_new", ("torch",), path=path)


def _mentions_model_new(path: str) -> bool:
    """Without running the file. One that does not parse may mention anything."""
    try:
        return "'ModelNew'" in ast.dump(ast.parse(Path(path).read_bytes()))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True


def parse(words: Sequence[str], device: str) -> list[Contender]:
    """The peers that `--against` names."""
    found: list[Contender] = []
    files = list(dict.fromkeys(filter(is_model_file, words)))
    distinct = len({Path(file).name for file in files}) == len(files)
    for word in words:
        if word in files:
            if not _mentions_model_new(word):
                raise Error(f"{word} does not define ModelNew")
            found.append(from_file(word, Path(word).name if distinct else word))
        elif word not in PEERS:
            known = f"{', '.join(PEERS)}, or a .py file that defines ModelNew"
            raise Error(f"unknown peer {word!r}; the peers are {known}")
        elif device != "cpu" and word in _ON_CPU_ONLY:
            raise Error(f"{word} is timed on a CPU only")
        else:
            found += PEERS[word]
        require(found[-1].packages, word)
    return list(dict.fromkeys(found))

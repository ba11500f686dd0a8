"""Fails if an inner loop of an x86 micro-kernel keeps vectors on the stack.

A small edit can make the compiler do that. The results stay right, but take up to half as long
again. Usage: objdump -dC --no-show-raw-insn libtailfuse.a | python check_spills.py
"""

import re
import sys
from collections.abc import Iterator

MICRO_KERNEL = re.compile(
    r"^[0-9a-f]+ <(.*cpu::avx\d+::(?:multiply|dot_|.*::sum_rows).*)>:$", re.MULTILINE
)
INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(.*)$", re.MULTILINE)
JUMP = re.compile(r"j\w+ +([0-9a-f]+) ")
SPILL = re.compile(r"%[yz]mm\d+,\S*\(%r[sb]p\)")
UNROLLED = 100
PRODUCTS = "vfmadd", "vdpbf16ps"


def inner_loops(function: str) -> Iterator[list[str]]:
    """The bodies of the loops that have no branch but the one that closes them.

    A long run of multiply-adds counts too, for it is a loop that is unrolled around a branch.
    """
    straight: list[tuple[int, str]] = []
    for address, text in INSTRUCTION.findall(function):
        straight.append((int(address, 16), text))
        if jump := JUMP.match(text):
            target = int(jump[1], 16)
            if straight[0][0] <= target < int(address, 16):
                yield [each for at, each in straight if at >= target]
            elif sum(each.startswith(PRODUCTS) for _, each in straight) >= UNROLLED:
                yield [each for _, each in straight]
        if jump or text.startswith("ret"):
            straight = []


def main() -> None:
    loops = [
        (name[1], body)
        for function in sys.stdin.read().split("\n\n")
        if (name := MICRO_KERNEL.search(function))
        for body in inner_loops(function)
        if any(text.startswith(PRODUCTS) for text in body)
    ]
    if not loops:
        sys.exit("the listing has no micro-kernel's loop")
    if spilling := {name for name, body in loops if any(map(SPILL.search, body))}:
        sys.exit("\n".join(f"spills in its inner loop: {name}" for name in sorted(spilling)))
    print(f"no spills in {len(loops)} inner loops")


if __name__ == "__main__":
    main()

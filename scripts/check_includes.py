"""Holds each #include to the table of folders in docs/architecture.md.

It also keeps each contraction algorithm's headers to its own folder.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What the table's phrases stand for: the starts of the paths that a folder may then include.
PHRASES = {
    "the public error and plain types": {
        "tailfuse/error.h",
        "tailfuse/types.h",
        "tailfuse/floats.h",
    },
    "the public profile": {"tailfuse/profile.h"},
    "the public API": {"tailfuse/"},
    "`tooling.h`": {"api/tooling.h", "api/cuda_tooling.h"},
    "all of these": {""},
}


# The others fall back on the direct algorithm and may pair their products, so they share these.
# So does attention.
SHARERS = ("src/cpu/contraction/", "src/cpu/routine/attention/")
ALGORITHM = re.compile(r"cpu/contraction/(?:(direct/|paired/inside.h|paired/kernels.h)|\w+/)")


def may_use_algorithm(name: str, header: str) -> bool:
    found = ALGORITHM.match(header)
    return not found or name.startswith(SHARERS if found[1] else f"src/{found[0]}")


def allowed_prefixes(page: str) -> dict[str, set[str]]:
    """For each folder of the table, how the paths that it includes may start."""
    table = page[page.index("| folder |") :].split("\n\n")[0]
    allowed: dict[str, set[str]] = {}
    for row in table.splitlines()[2:]:
        names, _, builds_on = (cell.strip() for cell in row.strip("|").split("|"))
        folder = re.findall(r"`(.+?)`", names)[0]
        prefixes = {Path(folder).name + "/"}
        for item in filter(None, builds_on.split(", ")):
            if item not in PHRASES and f"src/{item}" not in allowed:
                sys.exit(
                    f"docs/architecture.md: {folder} builds on {item!r}, which no row above is"
                )
            prefixes |= PHRASES.get(item) or allowed[f"src/{item}"]
        allowed[folder] = prefixes
    return allowed


def faults(root: Path) -> Iterator[str]:
    allowed = allowed_prefixes((root / "docs/architecture.md").read_text())
    files = (path for top in ("include", "src", "python") for path in (root / top).rglob("*"))
    for path in sorted(path for path in files if path.suffix in (".h", ".cpp")):
        name = path.relative_to(root).as_posix()
        folder = next((each for each in allowed if name.startswith(each + "/")), None)
        if folder is None:
            yield f"{name}: its folder has no row in docs/architecture.md"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            found = re.match(r'\s*#\s*include\s*["<](.+?)[">]', line)
            if not found:
                continue
            header = found[1]
            is_ours = any((root / top / header).is_file() for top in ("include", "src"))
            if ".." in header or (is_ours and not header.startswith(tuple(allowed[folder]))):
                yield f"{name}:{number}: {folder} may not include {header}"
            elif not may_use_algorithm(name, header):
                yield f"{name}:{number}: {header} belongs to an algorithm"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)

"""Values as people read them."""

_BYTE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def printable(text: object) -> str:
    """Spell out whatever could move a cursor, start a line or reverse the text around it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def brief(text: object, most: int = 120) -> str:
    whole = str(text)
    return whole if len(whole) <= most else f"{whole[: most // 2]}...{whole[-most // 2 :]}"


def milliseconds(nanoseconds: float | None) -> str:
    """Four significant digits, and never an exponent."""
    if nanoseconds is None:
        return "-"
    digits = max(0, min(6, 10 - len(str(abs(round(nanoseconds))))))
    return f"{nanoseconds / 1e6:.{digits}f}"


def interval(ends: tuple[float, float] | None) -> str:
    return " to ".join(map(milliseconds, ends)) if ends else "-"


def size(count: float | None) -> str:
    if count is None:
        return "-"
    unit, scale = next(((u, s) for u, s in _BYTE_UNITS if count >= s), ("B", 1))
    return f"{count / scale:.{int(count < 100 * scale and scale > 1)}f} {unit}"


def number(value: float | None, form: str = "{:.3g}") -> str:
    return "-" if value is None else form.format(value)

"""The one timer that every contender goes through."""

import time
from collections.abc import Callable


def time_calls(call: Callable[[], object], trials: int, tick: Callable[[], None]) -> list[float]:
    """Time whole calls. Each result is freed before the next call, outside the timed span."""
    call()  # After the checked call, one more lets allocators reach their steady state.
    seconds = []
    for _ in range(trials):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        del result
        tick()
    return seconds

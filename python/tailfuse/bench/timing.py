"""The one timer that every contender goes through."""

from collections.abc import Callable

from tailfuse.bench.devices import Device
from tailfuse.bench.protocol import FEWEST_TRIALS, MOST_TRIALS, Protocol


def time_calls(call: Callable[[], object], device: Device, protocol: Protocol) -> list[int]:
    """Nanoseconds of whole calls, after the warm-up and one trial that is dropped."""
    for _ in range(protocol.warmups):
        call()
        device.synchronize()
    device.release_cache()
    device.time(call)
    times: list[int] = []
    while len(times) < (protocol.fixed_trials or MOST_TRIALS):
        times.append(device.time(call))
        spent = sum(times) >= protocol.seconds * 1e9
        if protocol.fixed_trials is None and len(times) >= FEWEST_TRIALS and spent:
            break
    return times

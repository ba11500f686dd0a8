"""What ONNX Runtime's providers and session options, or any object with their fields, mean here."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tailfuse._core import Error
from tailfuse._options import FALLBACK, MOST_THREADS, Options

CPU = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]

_IDLE_PROVIDERS = (CPU, "AzureExecutionProvider")  # Every build lists the second, for its own ops.
_WRITES_NO_MODEL = "tailfuse writes no such model"
_OWN_ARITHMETIC = "tailfuse does not change its arithmetic"
# Entries that would change a result, or make one, unless they are off.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": _OWN_ARITHMETIC,
    "optimization.enable_gelu_approximation": _OWN_ARITHMETIC,
    "mlas.enable_gemm_fastmath_arm64_bfloat16": _OWN_ARITHMETIC,
    "session.disable_cpu_ep_fallback": "a session runs on the CPU",
    "session.optimized_model_filepath": _WRITES_NO_MODEL,
    "session.compile_only": _WRITES_NO_MODEL,
    "ep.context_enable": _WRITES_NO_MODEL,
}


def refusal(option: str, why: str) -> Error:
    return Error(f"the session option {option} cannot be honoured: {why}")


def _entry(sess_options: Any, key: str) -> str:
    try:
        return str(sess_options.get_session_config_entry(key) or "")
    except (AttributeError, LookupError, RuntimeError):  # It is not set.
        return ""


def warn(message: str) -> None:
    warnings.warn(f"tailfuse: {message}", stacklevel=4)


def _is_installed() -> bool:
    """Without importing it, which most models never need."""
    try:
        return find_spec(FALLBACK) is not None
    except ValueError:  # A stand-in for it is among the modules.
        return False


def parse(sess_options: Any) -> Options:
    if isinstance(sess_options, Mapping | Sequence):
        raise Error(f"sess_options must be a SessionOptions object, not {sess_options!r}")
    if getattr(sess_options, "optimized_model_filepath", ""):
        raise refusal("optimized_model_filepath", _WRITES_NO_MODEL)
    for key, why in _REFUSED_ENTRIES.items():
        if _entry(sess_options, key) not in ("", "0"):
            raise refusal(key, why)
    if getattr(sess_options, "enable_profiling", False):
        warn("enable_profiling writes no file; time a model with tailfuse.load(path).profile")
    if getattr(sess_options, "has_providers", bool)():
        warn("the providers of the session options are not used; the session runs on the CPU")
    threads = getattr(sess_options, "intra_op_num_threads", 0)
    if isinstance(threads, int):
        threads = min(threads, MOST_THREADS) if threads > 0 else None
    return Options.parse({"threads": threads, "fallback": FALLBACK if _is_installed() else None})


def data_folder(sess_options: Any) -> Path | None:
    """Where a model that is given as bytes has its external data."""
    folder = _entry(sess_options, "session.model_external_initializers_file_folder_path")
    return Path(folder) if folder else None


def check_providers(providers: Providers | None, provider_options: Sequence[Any] | None) -> None:
    """As in ONNX Runtime, one that is not available gives way to the CPU, with a warning."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise Error(f"providers must be a list, not {providers!r}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise Error(f"{len(providers)} providers have {len(provider_options)} provider_options")
    for provider in providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name not in _IDLE_PROVIDERS:
                    warn(f"provider {name} is not available; the session runs on the CPU")
            case _:
                raise Error(f"a provider is a name, or a name and a dict, not {provider!r}")

"""A program behind ONNX Runtime's calling convention."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tailfuse._core import Error
from tailfuse._program import Program, Source, read_onnx
from tailfuse.onnx import session_options
from tailfuse.onnx.model import Array, Input, Model
from tailfuse.onnx.session_options import CPU, Providers

if TYPE_CHECKING:
    from tailfuse.onnx.description import ModelMetadata, NodeArg


class MissingInput(Error, ValueError):
    """Callers of ONNX Runtime catch a `ValueError` for this."""


def _with_extents(model: Model, extents: Mapping[Any, int]) -> Model:
    inputs = [replace(x, dims=x.dims and [extents.get(n, n) for n in x.dims]) for x in model.inputs]
    return replace(model, inputs=inputs)


def _from_list(port: Input, values: list[Any]) -> Array:
    try:
        return np.array(values, port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(
            f"input {port.name} is a list that is no {port.dtype} array: {error}"
        ) from error


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`, on the CPU.

    Any number of threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,  # ONNX Runtime takes any, and none changes a result.
    ) -> None:
        options = session_options.parse(sess_options)
        session_options.check_providers(providers, provider_options)
        folder = session_options.data_folder(sess_options)
        model = read_onnx(path_or_bytes, folder, falls_back=bool(options.fallback))
        from tailfuse.onnx import description, overrides

        self._described = described = description.Description(model)
        names = {n: None for x in described.inputs for n in x.shape if isinstance(n, str)}
        described.extents.update(overrides.fixed_extents(sess_options, described.weights, [*names]))
        self._program = Program(_with_extents(model, described.extents), options)
        self._sess_options = sess_options
        self._ports = model.inputs
        self._input_names = model.input_names
        self._positions = {name: i for i, name in enumerate(model.output_names)}
        self._has_one_output = len(model.output_names) == 1

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Return the named outputs, or all of them for None or an empty list."""
        if run_options is not None and getattr(run_options, "terminate", False):
            raise Error("the run options have terminate set")
        positions = self._chosen(output_names) if output_names else None
        results = self._program(*self._given(input_feed))
        if self._has_one_output:
            results = (results,)
        return list(results) if positions is None else [results[i] for i in positions]

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(results, user_data, error_text)`."""
        feed = dict(zip(self._input_names, self._given(input_feed), strict=True))

        def work() -> None:
            try:
                results, fault = self.run(output_names, feed, run_options), ""
            except (Error, MemoryError) as error:
                results, fault = [], str(error) or type(error).__name__
            callback(results, user_data, fault)

        threading.Thread(target=work).start()

    def get_inputs(self) -> list["NodeArg"]:
        return list(self._described.inputs)

    def get_outputs(self) -> list["NodeArg"]:
        return list(self._described.outputs)

    def get_overridable_initializers(self) -> list["NodeArg"]:
        """The weights that the model also lists as inputs. `run` refuses them."""
        return list(self._described.overridable)

    def get_modelmeta(self) -> "ModelMetadata":
        return self._described.metadata

    def get_session_options(self) -> Any:
        """The object that the session was given, or None."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        session_options.check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """It changes nothing, as there is no second provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The profile's file name, which is empty as none is written."""
        return ""

    def _chosen(self, output_names: Iterable[str]) -> list[int]:
        if isinstance(output_names, str):
            raise Error(f"output_names must be a list of names or None, not {output_names!r}")
        try:
            return [self._positions[name] for name in output_names]
        except (KeyError, TypeError) as error:
            known = ", ".join(self._positions)
            raise Error(f"output {error.args[0]} is unknown: the model returns {known}") from None

    def _given(self, feed: Mapping[str, Any]) -> list[Any]:
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise Error(f"input_feed must map names to arrays, but is a {type(feed).__name__}")
        given = list(map(feed.get, self._input_names))
        if len(feed) != len(given):
            self._check_names(feed)
        for i, value in enumerate(given):
            if value is None and not self._ports[i].container.startswith("optional"):
                self._check_names(feed)
            elif isinstance(value, list) and not self._ports[i].container:
                given[i] = _from_list(self._ports[i], value)
        return given

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        """A name that is fed None counts as left out."""
        takes = f"the model takes {', '.join(self._input_names)}"
        needed = [x.name for x in self._ports if not x.container.startswith("optional")]
        if missing := [name for name in needed if feed.get(name) is None]:
            fed = ", ".join(map(str, feed)) or "nothing"
            raise MissingInput(f"missing input {', '.join(missing)}: {takes}, and was fed {fed}")
        for name, value in feed.items():
            if value is None or name in self._input_names:
                continue
            if any(name == each.name for each in self._described.overridable):
                remedy = "remove its initialiser from the model to feed it"
                raise Error(f"input {name} is a weight, which is packed at load: {remedy}")
            raise Error(f"input {name} is unknown: {takes}")

"""A KernelBench-style file: `Model`, `get_inputs` and `get_init_inputs`, and perhaps `ModelNew`."""

import contextlib
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tailfuse._core import Error
from tailfuse.bench.problems import SEED

PROBLEM_NAMES = ("Model", "get_inputs", "get_init_inputs")
_BATCH = "batch_size"


class ModelFile:
    """Loading runs the file, as importing it would. Given a `dtype`, all floats are put into it."""

    def __init__(
        self, path: str, needs: Sequence[str] = PROBLEM_NAMES, dtype: str | None = None
    ) -> None:
        self.path = path
        self._dtype = dtype
        self._batch: tuple[int, int] | None = None  # The file's own, and the one to cut it to.
        source = Path(path).read_bytes()
        # Dynamo and Triton look a class up through its module and its file.
        module = types.ModuleType(f"tailfuse_model_file_{len(sys.modules)}")
        module.__file__ = str(Path(path).resolve())
        sys.modules[module.__name__] = module
        sys.path.append(str(Path(module.__file__).parent))
        self.names = vars(module)
        with self._running("loading it"):
            exec(compile(source, module.__file__, "exec", dont_inherit=True), self.names)
        if missing := [name for name in needs if not callable(self.names.get(name))]:
            raise Error(f"{path} does not define {', '.join(missing)}")

    @contextlib.contextmanager
    def _running(self, what: str, seed: int = SEED) -> Iterator[None]:
        """The file's own code starts from a known seed, and is blamed for what it raises."""
        torch.manual_seed(seed)
        try:
            yield
        except (Error, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"{self.path}: {what} raised {type(error).__name__}: {cause}") from error

    def init_inputs(self) -> list[Any]:
        with self._running("get_init_inputs()"):
            return list(self.names["get_init_inputs"]() or ())

    def build(self, name: str = "Model", arguments: Sequence[Any] | None = None) -> nn.Module:
        """In training mode, and with the same weights whenever layers are made in one order."""
        arguments = self.init_inputs() if arguments is None else arguments
        with self._running(f"{name}()"):
            model = self.names[name](*arguments)
        if not isinstance(model, nn.Module):
            raise Error(f"{self.path}: {name} is not a torch.nn.Module")
        return model.to(getattr(torch, self._dtype)) if self._dtype else model

    def inputs(self, seed: int = SEED) -> list[Any]:
        with self._running("get_inputs()", seed):
            drawn = self.names["get_inputs"]()
        if not isinstance(drawn, list | tuple) or not any(map(torch.is_tensor, drawn)):
            raise Error(f"{self.path}: get_inputs() must return a list that holds a tensor")
        if self._batch is not None:
            own, wanted = self._batch
            drawn = [x[:wanted].clone() if batch_of([x]) == own else x for x in drawn]
        return converted(drawn, self._dtype) if self._dtype else list(drawn)

    def input_shapes(self) -> list[Any]:
        """The inputs without their values, and where the file allows, without their cost."""
        with contextlib.suppress(Error), torch.device("meta"):
            return weightless(self.inputs())
        return weightless(self.inputs())

    def set_batch(self, batch: int | None) -> None:
        """Through the file's `batch_size`, so that nothing larger is drawn, or else by cutting."""
        self._batch = None
        if batch is None or batch == (own := batch_of(self.input_shapes())):
            return
        if own is None:
            raise Error(f"{self.path}: the batch cannot be {batch}: no input has a batch axis")
        if self.names.get(_BATCH) == own:
            self.names[_BATCH] = batch
            if batch_of(self.input_shapes()) == batch:
                return
            self.names[_BATCH] = own
        if batch > own:
            cause = f"get_inputs() gives {own}, and follows no variable named {_BATCH}"
            raise Error(f"{self.path}: the batch cannot be {batch}: {cause}")
        self._batch = own, batch


def batch_of(inputs: Sequence[Any]) -> int | None:
    return next((x.shape[0] for x in inputs if torch.is_tensor(x) and x.dim()), None)


def moved(inputs: Sequence[Any], place: str) -> list[Any]:
    return [x.to(place) if torch.is_tensor(x) else x for x in inputs]


def converted(inputs: Sequence[Any], dtype: str) -> list[Any]:
    """With their floats in that type."""
    wanted = getattr(torch, dtype)
    return [x.to(wanted) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]


def weightless(inputs: Sequence[Any]) -> list[Any]:
    return moved(inputs, "meta")

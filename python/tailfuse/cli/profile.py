"""`tailfuse profile`."""

import argparse
from pathlib import Path

import tailfuse
from tailfuse import _files, _trace_file
from tailfuse._options import Options
from tailfuse._profile import Profile
from tailfuse._program import Program
from tailfuse.bench import contenders, problems
from tailfuse.cli import describe, fallback, overwriting, terminal


def _measure(arguments: argparse.Namespace) -> Profile:
    if arguments.fallback:
        with terminal.interruptible():
            program, given = fallback.example_call(arguments, Options(fallback=arguments.fallback))
            return program.profile(*given)
    if contenders.is_model_file(arguments.problem):
        with describe.model_case(arguments, "cpu") as (model, inputs):
            return tailfuse.profile(model, *inputs, options={"freeze": arguments.freeze})
    with terminal.interruptible():
        network = describe.network_of(arguments)
        arrays = problems.draw_inputs(network.graph, network.weights)
        sources = zip(network.graph.sources(), arrays, strict=True)
        inputs = [array for node, array in sources if node.name not in network.weights]
        return Program(network, Options(freeze=arguments.freeze)).profile(*inputs)


def main(arguments: argparse.Namespace) -> None:
    trace = None if arguments.trace is None else Path(arguments.trace)
    if trace:
        _files.require_writable(trace)
        if not arguments.force:
            what = "a trace that tailfuse wrote"
            overwriting.require_own(trace, _trace_file.is_own, what, overwriting.FORCE)
    profile = _measure(arguments)
    if trace:
        profile.save_trace(trace)
    print(profile)

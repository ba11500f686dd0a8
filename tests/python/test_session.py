"""`InferenceSession` beside ONNX Runtime's own."""

import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_helpers import assert_near, model_from, random

import tailfuse

NET = """(float[n, 3] x, float[3, 2] w, int64[2] to) => (float[n, 2] y, float[?, ?] z) {
    y = MatMul(x, w)
    z = Reshape(y, to)
}"""
W, X = random(3, 2), random(4, 3)
FEED = {"x": X, "to": np.array([2, -1])}
DATA = model_from(NET, w=W).SerializeToString()

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def both(data=DATA, options=None):
    kinds = tailfuse.InferenceSession, onnxruntime.InferenceSession
    return [kind(data, options) for kind in kinds]


def ports(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape, str(x)) for x in each] for each in lists]


@pytest.mark.parametrize("names", [None, [], ["z"], ("z", "y"), ["y", "z", "y"]])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x": [[1, 2, 3], [4, 5, 6]], "to": [1, 4]},
        {"x": random(3, 8).T[::-2]},
        {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)},
        {"x": np.empty((0, 3), np.float32), "to": np.array([0, 2])},
        {"unused": None},
    ],
)
def test_run(names, changes):
    got, expected = (session.run(names, FEED | changes) for session in both())
    assert type(got) is list
    for ours, theirs in zip(got, expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("source", ["net.model", Path("net.model"), DATA, bytearray(DATA)])
def test_a_model_is_a_path_of_any_name_or_bytes(source):
    Path("net.model").write_bytes(DATA)
    session = tailfuse.InferenceSession(
        path_or_bytes=source, disabled_optimizers=["NchwcTransformer"]
    )
    assert_near(session.run(output_names=["y"], input_feed=FEED)[0], X @ W)


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": X}, "missing input to: the model takes x, to, and was fed x"),
        (None, {"x": X, "too": [2, 4]}, "missing input to"),
        (None, FEED | {"q": X}, "input q is unknown"),
        (None, FEED | {"x": X.astype(float)}, "input x has dtype float64 but must be float32"),
        (None, FEED | {"x": X.T}, r"input x has shape \[3, 4\] but the model expects \[n, 3\]"),
        (None, FEED | {"x": [[1], [2, 3]]}, "input x is a list that is no float32 array"),
        (None, [X], "input_feed must map names to arrays"),
        (["q"], FEED, "output q is unknown: the model returns y, z"),
        ("y", FEED, "output_names must be a list"),
    ],
)
def test_what_onnxruntime_refuses_is_refused(names, feed, message):
    ours, theirs = both()
    with pytest.raises(Exception, match=r".") as their_error:
        theirs.run(names, feed)
    with pytest.raises(tailfuse.Error, match=message) as our_error:
        ours.run(names, feed)
    if message.startswith("missing"):
        assert isinstance(our_error.value, their_error.type)


def test_a_weight_cannot_be_fed():
    with pytest.raises(tailfuse.Error, match="input w is a weight"):
        tailfuse.InferenceSession(DATA).run(None, FEED | {"w": W})


@pytest.mark.parametrize(
    "text",
    [
        NET,
        "(float[n, ?, 3] x) => (float[] y) { y = Relu(x) }",
        "(float[n, ?, 3] x) => (y) { y = Relu(x) }",
        "(float[n, ?, 3] x) => (float[a, b, c] y) { y = Relu(x) }",
        "(float[n, 2] x) => (float[?, ?] y) { y = Relu(x) }",
        "(float[n, 2] x) => (float[1, 2] y) { y = Relu(x) }",
        "(float[n, 2] x) => (float[n] y) { y = Relu(x) }",
        "(float[n, 2] x) => (float[] y) { y = Concat<axis = 0>(x, x) }",
        "(float[-1, 2, 3] x) => (float[-1, 5, 3] y) { y = Relu(x) }",
        "(float[] x, bool b, int32[1] i) => (float[] y) { y = Relu(x) }",
        """(float[n, 2] x) => (float[n, m] y) {
            half = Constant<value = int64[2] {0, 1}>()
            flipped = Abs(half)
            pads = Concat<axis = 0>(half, flipped)
            y = Pad(x, pads)
        }""",
        "(float[n, 2] x) => (float[n, 2] x) { y = Relu(x) }",
    ],
)
def test_inputs_and_outputs_are_described_alike(text):
    ours, theirs = both(model_from(text, w=W).SerializeToString())
    assert ports(ours) == ports(theirs)


@pytest.mark.parametrize("version", [None, 0, 7])
def test_metadata(version):
    model = model_from(NET, w=W)
    model.MergeFrom(
        onnx.ModelProto(producer_name="me", domain="org", doc_string="a", model_version=version)
    )
    model.graph.doc_string = "b"
    onnx.helper.set_model_props(model, {"character": "é\n中" * 5000})
    ours, theirs = (session.get_modelmeta() for session in both(model.SerializeToString()))
    fields = [name for name in dir(theirs) if not name.startswith("_")]
    assert ours._asdict() == {name: getattr(theirs, name) for name in fields}


@pytest.mark.filterwarnings("error")
def test_providers():
    cpu = "CPUExecutionProvider"
    session = tailfuse.InferenceSession(DATA, None, [(cpu, {"arena_extend_strategy": 1})])
    session.set_providers([cpu], [{}])
    session.disable_fallback()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available") as caught:
        session = tailfuse.InferenceSession(DATA, providers=["CUDAExecutionProvider", cpu])
    assert caught[0].filename == __file__
    assert (session.get_providers(), session.get_provider_options()) == ([cpu], {cpu: {}})
    for given in ((cpu,), ([3],), ([cpu], [{}, {}])):
        with pytest.raises(tailfuse.Error, match="provider"):
            tailfuse.InferenceSession(DATA, None, *given)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [onnxruntime.SessionOptions, SimpleNamespace])
@pytest.mark.parametrize(("asked", "threads"), [(3, 3), (0, None), (-1, None)])
def test_the_thread_count_is_taken_from_the_options(kind, asked, threads):
    options = kind()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = asked, False
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    session = tailfuse.InferenceSession(DATA, options)
    assert session._program._options.threads == threads
    assert session.get_session_options() is options


OTHER = onnxruntime.OrtValue.ortvalue_from_numpy(2 * W)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x.add_initializer("w", OTHER), r"add_initializer\('w'\)"),
        (lambda x: x.add_external_initializers(["w"], [OTHER]), "add_external_initializers"),
        (lambda x: setattr(x, "optimized_model_filepath", "a.onnx"), "optimized_model_filepath"),
        (lambda x: x.add_session_config_entry("session.set_denormal_as_zero", "1"), "denormal"),
        (lambda x: x.add_session_config_entry("session.disable_cpu_ep_fallback", "1"), "cpu_ep"),
    ],
)
def test_an_option_that_would_change_results_is_refused(change, named):
    change(options := onnxruntime.SessionOptions())
    with pytest.raises(tailfuse.Error, match=f"session option .*{named}.* cannot be honoured"):
        tailfuse.InferenceSession(DATA, options)


def test_options_that_change_no_result_are_accepted():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.enable_profiling = True
    with pytest.warns(UserWarning, match="enable_profiling writes no file"):
        session = tailfuse.InferenceSession(DATA, options)
    assert_near(session.run(None, FEED)[0], X @ W)
    assert options.enable_profiling
    assert session.end_profiling() == ""
    assert not list(Path().iterdir())


def test_a_free_dimension_is_overridden():
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 4)
    ours, theirs = both(options=options)
    assert ports(ours) == ports(theirs)
    assert_near(ours.run(None, FEED)[0], X @ W)
    with pytest.raises(tailfuse.Error, match=r"expects \[4, 3\]"):
        ours.run(None, FEED | {"x": X[:2]})


def test_bytes_find_their_external_data_through_the_options():
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(model_from(NET, w=W), "net.onnx", **external)
    options, key = (
        onnxruntime.SessionOptions(),
        "session.model_external_initializers_file_folder_path",
    )
    options.add_session_config_entry(key, str(Path.cwd()))
    session = tailfuse.InferenceSession(Path("net.onnx").read_bytes(), options)
    assert_near(session.run(None, FEED)[0], X @ W)


def test_run_options():
    session, options = tailfuse.InferenceSession(DATA), onnxruntime.RunOptions()
    assert_near(session.run(None, FEED, options)[0], X @ W)
    options.terminate = True
    with pytest.raises(tailfuse.Error, match="terminate"):
        session.run(None, FEED, run_options=options)


def test_run_async():
    session, calls = tailfuse.InferenceSession(DATA), queue.Queue()
    session.run_async(["y"], FEED, lambda *arguments: calls.put(arguments), "mine")
    (y,), *rest = calls.get(timeout=60)
    assert_near(y, X @ W)
    assert rest == ["mine", ""]
    session.run_async(["q"], FEED, lambda *arguments: calls.put(arguments), None)
    assert calls.get(timeout=60) == ([], None, "output q is unknown: the model returns y, z")


def test_many_threads_share_a_session():
    session, inputs = (
        tailfuse.InferenceSession(DATA),
        [random(n % 12 + 1, 3, seed=n) for n in range(96)],
    )
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: session.run(["y"], FEED | {"x": x})[0], inputs)
    for x, y in zip(inputs, results, strict=True):
        assert_near(y, x @ W)


def test_it_imports_neither_onnxruntime_nor_onnx_nor_protobuf(python):
    Path("net.onnx").write_bytes(DATA)
    code = """
        import sys
        session = tailfuse.InferenceSession("net.onnx")
        names = [port.name for port in session.get_outputs()]
        y, z = session.run(names, {"x": [[1, 2, 3]], "to": [2, 1]})
        print(z.shape, {"onnx", "onnxruntime", "google.protobuf"} & set(sys.modules))
        print(session.get_outputs()[0].shape, "onnxruntime" in sys.modules)
    """
    assert python(code).splitlines() == ["(2, 1) set()", "['n', 2] False"]

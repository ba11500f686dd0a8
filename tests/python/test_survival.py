"""Limits, scarce memory, long runs and unusual environments, each in a process of its own."""

import subprocess
import textwrap

import pytest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("'#' * (64 << 20)", "a graph file may hold at most 64 MiB"),
        (
            "''.join(f'y{i} = neg(x)\\n' for i in range(10**6))",
            "250001: the graph exceeds the limit of 250000 nodes",
        ),
        ("'y = add(x' + ', 1' * 10**7", "2: a list exceeds the limit of 4096 entries"),
        ("'y = input f32[' + '1,' * 10**7", "2: a list exceeds the limit of 4096 entries"),
        ("'return x' + ', x' * 10**7", "2: the graph exceeds the limit of 4096 outputs"),
        ("'y = sum(x, axes=' + '[' * 10**7", "2: expected an integer but found '['"),
        ("'y = ' + 'neg(' * 10**7", "2: neg is not defined"),
        ("'y' * 10**7 + ' = neg(x)'", "2: a name of 10000000 bytes exceeds the limit of 1024"),
        ("'y = input f32[' + '1,' * 9 + ']'", "2: input: rank 9 exceeds the limit of 8"),
        ("'y = input f32[16777216, 16777217]'", "exceeds the size limit of 2^48"),
    ],
)
def test_past_a_limit_is_refused_in_little_memory_and_time(python, text, message):
    printed = python(f"""
        open("net.tfg", "w").write("x = input f32[1]\\n" + {text})
        allow(512 << 20)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
        try:
            tailfuse.load("net.tfg")
        except tailfuse.Error as error:
            print(error)
    """)
    assert printed.startswith("net.tfg:")
    assert printed.endswith(message)


def test_a_graph_at_the_node_limit_is_read(python):
    code = r"""
        lines = "".join(f"x{i + 1} = neg(x{i})\n" for i in range(249_999))
        text = f"tfg 1\nx0 = input f32[4]\n{lines}return x249999\n"
        allow(512 << 20)
        print(_core.Graph.parse(text.encode(), "net").text() == text)
    """
    assert python(code) == "True"


@pytest.mark.parametrize("returned", ["a", "y"], ids=["output", "workspace"])
def test_out_of_memory_gives_the_bytes_and_the_program_still_works(python, returned):
    printed = python(f"""
        program = load('''
            x = input f32[8192, 1]
            w = param f32[4096, 1]
            v = param f32[1, 4096]
            h = linear(x, w)
            a = relu(h)
            y = linear(a, v)
            return {returned}''')
        inputs = [np.ones(shape, "f") for shape in ([8192, 1], [4096, 1], [1, 4096])]
        expected = program(*inputs)[-1, -1]
        tailfuse.empty_cache()
        allow(32 << 20)
        try:
            program(*inputs)
        except MemoryError as error:
            print(error)
        allow(1 << 30)
        assert program(*inputs)[-1, -1] == expected == {1 if returned == "a" else 4096}
    """)
    assert printed == f"out of memory: {8192 * 4096 * 4} bytes are needed"


def test_idle_buffers_give_way_when_memory_is_short(python):
    python("""
        _core.empty([32 << 20], ())
        assert _core.memory_use().idle == 128 << 20
        allow(8 << 20)
        held = [_core.empty([1 << 17], ()) for _ in range(128)]
    """)


def assert_memory_levels_off(python, set_up):
    """`set_up` defines call(i). The first 2,000 calls may fill caches.

    It counts the bytes in use, as the resident size also moves with the heap's fragmentation.
    """
    measure = """
        import ctypes
        class MallInfo(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = MallInfo
        def in_use():
            _, _, _, _, mapped, _, _, in_heap, _, _ = mallinfo().counts
            return mapped + in_heap + _core.memory_use().in_use
        for i in range(10_000):
            if i == 2000:
                before = in_use()
            call(i * 7919 % 10_000)
        print(in_use() - before)
    """
    code = textwrap.dedent(set_up) + textwrap.dedent(measure)
    assert int(python(code, OMP_NUM_THREADS="1", PYTHONMALLOC="malloc")) < 1 << 20


def test_memory_is_bounded_over_10000_calls_with_new_strides_and_weights(python):
    set_up = r"""
        text = "x = input f32[2, 64]\nw = param f32[32, 64]\ny = linear(x, w)\nreturn y"
        program = load(text, freeze=True)
        memory = np.ones(1 << 15, "f")
        def call(i):
            x = np.lib.stride_tricks.as_strided(memory, (2, 64), (4 * (64 + i), 4))
            assert program(x, np.full((32, 64), i, "f"))[1, 1] == 64 * i
    """
    assert_memory_levels_off(python, set_up)


@pytest.mark.slow
def test_memory_is_bounded_over_10000_torch_calls_with_new_shapes(python):
    set_up = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU()).eval()
        options = {"strict": True, "freeze": True}
        fast = torch.compile(model, backend="tailfuse", dynamic=True, options=options)
        @torch.no_grad()
        def call(i):
            shape = (5 + i % 100, 6 + i // 100)
            assert fast(torch.ones(3, 2, *shape)).shape == (3, 4, *shape)
    """
    assert_memory_levels_off(python, set_up)


def test_the_pool_stays_near_the_largest_of_changing_sizes(python):
    python("""
        largest = 200 << 21
        before = status("VmSize")
        for i in range(10_000):
            _core.empty([(1 + i % 200) << 19], ())
            assert _core.memory_use().idle <= largest
        assert status("VmSize") - before <= largest + (4 << 20)
    """)


def test_pooled_buffers_that_are_cut_and_merged_never_overlap(python):
    python("""
        generator = np.random.default_rng(0)
        held = {}
        for i in range(5000):
            slot = generator.integers(12)
            if slot in held:
                array, mark = held.pop(slot)
                assert (array[:: 1 << 18] == mark).all()
            else:
                array = _core.empty([int(generator.integers(1, 9)) << 19], ())
                array[:: 1 << 18] = i
                held[slot] = array, i
        del array, held
        assert _core.memory_use().idle <= 12 * (8 << 21)
    """)


def test_default_threads_follow_the_affinity_mask_unless_chosen(python):
    code = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(_core.machine().threads)
    """
    assert python(code) == "1"
    assert python(code, OMP_NUM_THREADS="3") == "3"


def test_a_locale_with_decimal_commas_changes_nothing(python, tmp_path):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de"], check=True)
    code = r"""
        import locale
        text = "tfg 1\nx = input f32[4096] ~ normal(0.5, 1234.5)\ny = div(x, 2.5)\nreturn y\n"
        classic = load(text).explain()
        locale.setlocale(locale.LC_ALL, "de")
        assert locale.localeconv()["decimal_point"] == ","
        assert _core.Graph.parse(text.encode(), "net").text() == text
        assert load(text).explain() == classic
        print(load(text)(np.full(4096, 5, "f"))[0])
    """
    assert python(code, LOCPATH=str(tmp_path)) == "2.0"

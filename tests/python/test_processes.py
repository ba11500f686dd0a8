"""Forks, signals and limits on threads, each in a process of its own."""

import textwrap

import pytest

# The scale is folded into the weights, which are then packed: most of a first call holds a lock.
WIDE = r"""
import signal, threading
TEXT = '''
    x = input f32[1, 768, 6, 6]
    w = param f32[768, 768, 3, 3]
    s = param f32[768, 1, 1]
    c = conv(x, w, padding=1)
    y = mul(c, s)
    return y'''
generator = np.random.default_rng(0)
shapes = (1, 768, 6, 6), (768, 768, 3, 3), (768, 1, 1)
inputs = [generator.standard_normal(shape, "f") for shape in shapes]
expected = load(TEXT, freeze=True)(*inputs)
"""


def test_a_child_forked_during_another_threads_first_call_gets_the_same_result(python):
    code = """
        for delay in (0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.04):
            program = load(TEXT, freeze=True)
            first = threading.Thread(target=program, args=inputs)
            first.start()
            time.sleep(delay)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if np.array_equal(program(*inputs), expected) else 1)
            first.join()
            assert os.waitpid(child, 0)[1] == 0, delay
            assert np.array_equal(program(*inputs), expected)
    """
    python(WIDE + textwrap.dedent(code))


FIRST_CALLS = {
    "graph": """
        text = "x = input f32[3]\\nw = param f32[3]\\ny = mul(x, w)\\nreturn y"
        program = load(text, freeze=True)
        inputs = np.float32([1, 2, 3]), np.float32([3, 3, 3])
    """,
    "ONNX, with an op that the onnx package computes": """
        import onnx.parser
        onnx.save(onnx.parser.parse_model('''
            <ir_version: 9, opset_import: ["": 20]> g (float[n] x) => (float[n] y) {
                s = Shape(x)
                same = BitwiseAnd(s, s)
                scale = Cast<to = 1>(same)
                y = Mul(x, scale)
            }'''), "net.onnx")
        program, inputs = tailfuse.load("net.onnx"), [np.float32([1, 2, 3])]
    """,
}


@pytest.mark.parametrize("kind", FIRST_CALLS)
def test_no_fork_falls_within_an_import_of_a_first_call(python, kind):
    code = """
        import signal, sys, threading
        ready = threading.Event()
        class SlowFinder:
            def find_spec(*_):
                if not ready.is_set():
                    ready.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, SlowFinder())
        first = threading.Thread(target=lambda: (program(*inputs), ready.set()))
        first.start()
        ready.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(program(*inputs).tolist() != [3, 6, 9])
        print(os.waitpid(child, 0)[1])
    """
    assert python(FIRST_CALLS[kind] + code) == "0"


def test_a_child_can_take_a_python_lock_that_was_held(python):
    printed = python("""
        from tailfuse._locks import new_lock
        lock = new_lock()
        lock.acquire()
        if (child := os.fork()) == 0:
            os._exit(int(lock.locked()))
        print(os.waitpid(child, 0)[1], lock.locked())
    """)
    assert printed == "0 True"


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_ends_one_long_stage_before_its_output_is_whole(python, threads):
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        program = load('''
            x = input f32[64, 512, 64, 64]
            w = param f32[16, 512, 21, 21]
            y = conv(x, w)
            return y''', rewrites={"winograd": False})
        x = np.broadcast_to(np.float32(1), (64, 512, 64, 64))
        w = np.ones((16, 512, 21, 21), "f")
        out = np.zeros((64, 16, 44, 44), "f")
        def press():
            while not out.any():
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=press).start()
        try:
            program(x, w, out=out)
        except KeyboardInterrupt:
            print(np.unique(out).tolist())
    """
    assert python(code, OMP_NUM_THREADS=threads) == str([0.0, 512.0 * 21 * 21])


def test_a_first_call_that_is_ended_leaves_no_half_packed_weights(python):
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in (0.001, 0.01, 0.03, 0.05):
            program = load(TEXT, freeze=True)
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    program(*inputs)
            except KeyboardInterrupt:
                assert np.array_equal(program(*inputs), expected), delay
    """
    python(WIDE + textwrap.dedent(code))


def test_a_handler_that_returns_lets_the_call_go_on_and_may_call_the_program(python):
    code = """
        program, results = load(TEXT, freeze=True), []
        signal.signal(signal.SIGALRM, lambda *_: results.append(program(*inputs)))
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        while len(results) < 2:
            results.append(program(*inputs))
        time.sleep(0.01)
        assert all(np.array_equal(result, expected) for result in results)
    """
    python(WIDE + textwrap.dedent(code))


@pytest.mark.parametrize(("spare", "started"), [(30, 0), (100, 1), (1000, 3)])
def test_a_call_starts_the_threads_that_there_is_room_for(python, spare, started):
    code = f"""
        def threads():
            return len(os.listdir("/proc/self/task"))
        program = load("x = input f32[1024, 1024]\\ny = tanh(x)\\nreturn y")
        x, before = np.full((1024, 1024), 50, "f"), threads()
        allow({spare} << 20)
        assert (program(x) == 1).all()
        print(threads() - before)
        allow(1 << 30)
        assert (program(x) == 1).all()
        print(threads() - before)
    """
    assert python(code, OMP_NUM_THREADS="4", OMP_STACKSIZE="64M").split() == [str(started), "3"]

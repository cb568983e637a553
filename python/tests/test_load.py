"""`uopc.load` on programs."""

import collections
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import uopc

SCALE = """
input x: f32[2, 3]
weight factor: f32[1]
output y: f32[2, 3]
kernel scale(y: f32[6], x: f32[6], factor: f32[1]) { for i in 6 { y[i] = x[i] * factor[0] } }
scale(y, x, factor)
"""
COUNT = """
var n in 0..=4
input x: i32[4]
state total: i32[1]
output seen: i32[1]
kernel gather_up(total: i32[1], x: i32[4]) { i = range(n); total[0] = total[0] + reduce<add>(x[i], i) }
kernel show(seen: i32[1], total: i32[1]) { seen[0] = total[0] }
gather_up(total, x)
show(seen, total)
"""
SPIN = """
var n in 0..=1000000000000
output y: f64[1]
kernel spin(y: f64[1]) { i = range(n); y[0] = reduce<max>(sin(cast<f64>(i)), i) }
spin(y)
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def scale():
    return uopc.load(SCALE, data={"factor": [10]})


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "uopc", *map(str, arguments)], capture_output=True, text=True)


def misaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:]
    memory[:] = array.reshape(-1).view(np.uint8)
    return memory.view(array.dtype).reshape(array.shape)


class Lender:
    """An array of a library that has only DLPack's first version."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    "given",
    [
        X,
        X.tolist(),
        X.reshape(6),
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.frombuffer(X.tobytes(), np.float32),
        X.astype(">f4"),
        misaligned(X),
        Lender(X),
        Lender(np.asfortranarray(X)),
    ],
)
def test_every_layout_gives_one_answer(scale, given):
    assert np.array_equal(scale(given)["y"], X * 10)


def test_arguments_go_in_order_by_name_or_in_a_mapping(scale):
    assert scale.inputs == {"x": uopc.Port("f32", (2, 3))}
    assert all(
        np.array_equal(result["y"], X * 10)
        for result in (scale(X), scale(x=X), scale(collections.OrderedDict(x=X)), scale({"x": X}))
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda program: program(X.astype(np.float64)), r'wrong dtype: input "x" is f32\[2, 3\], but f64'),
        (lambda program: program(X.T.copy()), "wrong shape"),
        (lambda program: program(X.astype(complex)), "complex128"),
        (lambda program: program("six"), "no array of numbers"),
        (lambda program: program(None), "no array of numbers"),
        (lambda program: program(), "input 'x' is missing"),
        (lambda program: program(X, X), "2 arrays were given"),
        (lambda program: program(X, x=X), "given twice"),
        (lambda program: program(z=X), "no input or variable 'z'"),
        (lambda program: program.write("y", X), "no weight or state 'y'"),
        (lambda _: uopc.load(SCALE), "weight 'factor'.* is missing"),
        (lambda _: uopc.load(SCALE, "abacus"), "abacus"),
        (lambda _: uopc.load(SCALE, threads=-1), "option 'threads' must be"),
        (lambda program: program([1e40] * 6), "cannot hold"),
        (lambda _: uopc.load(SCALE, speed=1), "no option"),
        (lambda _: uopc.load("no such file.uop"), "no such file.uop"),
        (lambda _: uopc.load(COUNT)([1, 2, 3, 4.5], n=1), "cannot hold"),
        (lambda _: uopc.load(COUNT)([1, 2, 3, 4], n=5), "outside its range"),
    ],
)
def test_mistakes_are_named(scale, call, cause):
    with pytest.raises(uopc.Error, match=cause):
        call(scale)


def test_kept_results_stay_and_outlast_their_program():
    program = uopc.load(SCALE, data={"factor": [1]})
    kept = [program(X + step)["y"] for step in range(40)]
    del program
    gc.collect()
    assert all(np.array_equal(result, X + step) for step, result in enumerate(kept))


def test_dropped_results_are_used_again_and_inputs_are_let_go(scale):
    given = X.copy()
    before = sys.getrefcount(given)
    assert len({scale(given)["y"].ctypes.data for _ in range(100)}) == 1
    assert sys.getrefcount(given) == before


def test_state_variables_and_weights():
    program = uopc.load(COUNT, data={"total": [100]})
    assert program.variables == {"n": range(5)}
    assert [program([1, 2, 3, 4], n=n)["seen"][0] for n in (2, np.int64(4))] == [103, 113]
    program.write("total", [7])
    assert program.read("total").tolist() == [7]


def test_threads_may_share_a_program(scale):
    found = {}

    def work(step):
        found[step] = all(np.array_equal(scale(X + step)["y"], (X + step) * 10) for _ in range(500))

    threads = [threading.Thread(target=work, args=(step,)) for step in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert found == dict.fromkeys(range(4), True)


def test_files_and_saved_programs(tmp_path):
    source, saved, data = tmp_path / "scale.uop", tmp_path / "scale.saved", tmp_path / "data.npz"
    source.write_bytes(b"\xef\xbb\xbf" + SCALE.replace("\n", "\r\n").encode())
    np.savez(data, factor=np.float32([3]))
    assert command("build", source, "-o", saved).returncode == 0
    with pytest.raises(uopc.Error, match="trusted=True"):
        uopc.load(saved, data=data)
    for program in (uopc.load(source, data=data), uopc.load(str(saved), data=[data], trusted=True)):
        assert np.array_equal(program(X)["y"], X * 3)


def test_the_command_has_its_statuses():
    assert [command(*line).returncode for line in (["--version"], ["run", "missing.uop"], ["frobnicate"])] == [0, 1, 2]


def test_ctrl_c_ends_a_long_replay():
    # The thread prints only if the replay has let go of the GIL.
    script = f"""
import signal, threading, uopc
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
program = uopc.load({SPIN!r}, threads=1)
program(n=1)
threading.Timer(0.2, lambda: print("running", flush=True)).start()
try:
    program(n=10**12)
except KeyboardInterrupt:
    print("interrupted")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            time.sleep(0.1)
            os.kill(child.pid, signal.SIGINT)
            assert (child.communicate(timeout=60)[0], child.returncode) == ("interrupted\n", 0)
        finally:
            child.kill()


def test_numpy_is_all_that_it_imports():
    script = "import sys, uopc; print(sorted({'torch', 'tinygrad', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['numpy']\n"


def test_tensors_of_pytorch_give_its_tensors(scale):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    for given in (
        x,
        torch._neg_view(-x),
        x.clone().requires_grad_(),
        x.T.contiguous().T,
        torch.from_numpy(misaligned(X)),
    ):
        assert torch.equal(scale(given)["y"], x * 10)
    halves = uopc.load(SCALE.replace("f32", "bf16"), data={"factor": torch.tensor([2.0]).bfloat16()})
    assert torch.equal(halves(x.bfloat16())["y"], x.bfloat16() * 2)

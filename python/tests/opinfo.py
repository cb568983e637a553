"""Runs PyTorch's own operator samples through the backend, and says how much of core ATen passes.

    python tests/opinfo.py [--device cuda] [--dtypes float32,int64] [--samples N] [--vary] [REGEX]

It fails if a result is wrong, or if the backend raises where PyTorch's own tracing does not.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import random
import re
import sys
import traceback
import warnings

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from uopc._torch import steps
from uopc._torch.decompositions import decompositions

#: Their values are not defined, or are any of several: only shapes and dtypes are compared.
UNDEFINED = re.compile(
    r"empty|^(resize|rand|normal|bernoulli|uniform|multinomial|cauchy|geometric|exponential|log_normal)|dropout|rrelu|fractional"
)
#: PyTorch leaves the order of equal elements open, so only the sum of their positions is compared.
TIES = {"sort", "argsort"}


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(str(operator))
        return operator(*args, **(kwargs or {}))


def core_operators():
    names = {
        name.partition("::")[2].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    packets = [getattr(torch.ops.aten, name) for name in names]
    overloads = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    return {str(operator) for operator in overloads if torch.Tag.core in operator.tags}


def with_gradients(function, tensors):
    tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    results = [leaf for leaf in pytree.tree_leaves(function(*tensors)) if isinstance(leaf, torch.Tensor)]
    sources, ends = [t for t in tensors if t.requires_grad], [t for t in results if t.requires_grad]
    if not sources or not ends:
        return results
    slopes = [torch.arange(end.numel(), device=end.device).cos().reshape(end.shape).to(end.dtype) for end in ends]
    gradients = torch.autograd.grad(ends, sources, slopes, materialize_grads=True)
    return [*results, *gradients]


def require_close(name, found, expected, exact):
    """Within PyTorch's usual tolerances of its own result, or else at most three times as far from the exact one."""
    if UNDEFINED.search(name):
        found, expected = ([torch.zeros_like(tensor) for tensor in side] for side in (found, expected))
    assert len(found) == len(expected)
    for position, (own, theirs) in enumerate(zip(found, expected, strict=True)):
        if name in TIES and not theirs.is_floating_point() and position == (name != "argsort"):
            own, theirs = own.sum(), theirs.sum()
        try:
            torch.testing.assert_close(own, theirs, equal_nan=True)
        except AssertionError:
            if not theirs.is_floating_point() or (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
                raise
            truth = exact()[position].to(torch.float64)
            finite = truth[truth.isfinite()]
            scale = finite.abs().max().item() if finite.numel() else 0
            error = (theirs - truth).nan_to_num(0, 0, 0).abs().max().item()
            slack = 3 * error + 8 * torch.finfo(theirs.dtype).eps * scale
            torch.testing.assert_close(own.double(), truth, rtol=0, atol=slack, equal_nan=True)


def widened(leaf):
    if isinstance(leaf, torch.dtype):
        return torch.float64 if leaf.is_floating_point else leaf
    return leaf.to(widened(leaf.dtype)) if torch.is_tensor(leaf) else leaf


def check(info, sample, vary, learns):
    """The operators that a sample uses, and those of them that ran in PyTorch; `None` if PyTorch cannot trace it."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given, other=lambda leaf: leaf):
        rest = iter(given)
        first, args, kwargs = structure.unflatten(
            [next(rest) if torch.is_tensor(leaf) else other(leaf) for leaf in leaves]
        )
        results = info.op(first, *args, **kwargs)
        # Of equal elements, any may be among the greatest.
        return (results[0], first.gather([*args, -1][1], results[1])) if info.name == "topk" else results

    def compiled(compiler, table):
        return aot_function(function, compiler, decompositions=table, keep_inference_input_mutations=True, dynamic=vary)

    def compile_graph(graph, _):
        seen.operators.update(str(node.target) for node in graph.graph.nodes)
        return steps.CompiledGraph(graph, {"threads": 1, "cache": 0}, False)

    def copies(change=lambda tensor: tensor):
        # Norms write their running statistics. Other arguments keep their strides.
        fresh = (tensor.detach().clone() if "norm" in info.name else tensor.detach() for tensor in tensors)
        return [
            change(own).requires_grad_(learns and old.requires_grad) for own, old in zip(fresh, tensors, strict=True)
        ]

    def exact():
        return with_gradients(functools.partial(function, other=widened), copies(widened))

    try:
        with Seen() as seen:
            expected = with_gradients(function, copies())
            # Here a dispatch mode also sees the operators that autograd takes apart.
            with torch.inference_mode():
                function(*copies())
    except Exception:
        return None
    steps._reported.clear()
    try:
        require_close(info.name, with_gradients(compiled(compile_graph, decompositions()), copies()), expected, exact)
    except Exception:
        try:
            plain = compiled(lambda graph, _: make_boxed_func(graph), {})
            require_close(info.name, with_gradients(plain, copies()), expected, exact)
        except Exception:
            return None
        raise
    return seen.operators, set(steps._reported)


def check_operator(job):
    position, options = job
    info, counts, used, left, failures = op_db[position], collections.Counter(), set(), set(), []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for dtype in (getattr(torch, name) for name in options.dtypes.split(",")):
        if not info.supports_dtype(dtype, options.device):
            continue
        torch.manual_seed(0)
        learns = (
            info.supports_autograd
            and dtype in info.supported_backward_dtypes(options.device)
            and dtype.is_floating_point
        )
        # Halves have ties, and the gradient follows whichever order a sort gives those.
        learns &= dtype.itemsize > 2 or info.name not in ("sort", "msort", "topk")
        samples = list(enumerate(info.sample_inputs(options.device, dtype, requires_grad=learns)))
        for number, sample in random.Random(0).sample(samples, min(options.samples, len(samples))):
            try:
                outcome = check(info, sample, options.vary, learns)
                # It may be only the gradient that falls back.
                if learns and outcome and outcome[1] and (alone := check(info, sample, options.vary, False)):
                    used |= set() if alone[1] else alone[0]
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1].name
                cause = " ".join(repr(error).split())[:300]
                failures.append(f"{info.full_name} {dtype} #{number}: in {place}: {cause}")
                continue
            counts["not traced by PyTorch" if outcome is None else "fall back" if outcome[1] else "pass"] += 1
            if outcome:
                used |= set() if outcome[1] else outcome[0]
                left |= outcome[1]
    return counts, used, left, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", default="float32")
    parser.add_argument("--samples", type=int, default=10**6, help="the most for each operator and dtype")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--vary", action="store_true", help="make sizes variables")
    parser.add_argument("--least", type=float, default=0, help="the share of core ATen that must pass")
    options = parser.parse_args()
    jobs = [(at, options) for at, info in enumerate(op_db) if re.search(options.pattern, info.full_name)]
    counts, used, left, wrong = collections.Counter(), set(), set(), 0
    pool = multiprocessing.get_context("spawn").Pool(options.jobs, vary_at_once if options.vary else None)
    done = 0
    with pool, contextlib.suppress(KeyboardInterrupt):
        for own_counts, own_used, own_left, failures in pool.imap_unordered(check_operator, jobs):
            counts, used, left, wrong = counts + own_counts, used | own_used, left | own_left, wrong + len(failures)
            done += 1
            print(*failures[:3], sep="\n", end="\n" if failures else "", flush=True)
    core = core_operators()
    passed = core & used
    print(f"{done} of {len(jobs)} operators; samples: {dict(counts)}, wrong: {wrong}")
    print(
        f"core ATen: {len(passed)} of {len(core)} pass, of which these fall back on some samples:",
        *sorted(passed & left),
    )
    print("fall back:", *sorted((core & left) - passed))
    print("in no sample:", *sorted(core - used - left))
    print("not core, and fall back:", *sorted(left - core))
    return 1 if wrong or done < len(jobs) or len(passed) < options.least * len(core) else 0


def vary_at_once():
    from uopc._torch.regions import Region

    Region.varies_at_once = True


if __name__ == "__main__":
    sys.exit(main())

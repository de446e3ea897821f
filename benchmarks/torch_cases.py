"""A seeded sample of PyTorch's own `OpInfo` and `ModuleInfo` cases, through `torch.compile`.

Each operator and module gets a case in float32 and one in another type that it takes. Values,
types, strides and changes to arguments are compared with eager mode's. With `--dynamic`, sizes
and integers are free, and the same function also takes the case with longer axes and other values.

python -m benchmarks.torch_cases [--seed N] [--share 0.2] [--dynamic] [NAME ...]
"""

import argparse
import contextlib
import copy
import gc
import logging
import multiprocessing
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.torch_backend import backend

OTHER_TYPES = "float64 float16 bfloat16 int64 int32 int8 uint8 bool"
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-7}  # and else 1e-4
PATIENCE = 300  # seconds for one operator
_VARIATIONS = 2
Case = tuple[Callable[..., Any], Any]


def name_of(info: Any) -> str:
    variant = getattr(info, "variant_test_name", "")
    return f"{info.name}.{variant}" if variant else info.name


def case_of(info: Any, dtype: torch.dtype, choose: random.Random) -> Case:
    if hasattr(info, "sample_inputs"):
        sample = choose.choice(list(info.sample_inputs("cpu", dtype)))
        return info.op, ((sample.input, *sample.args), sample.kwargs)
    made = info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False)
    sample = choose.choice([each for each in made if each.forward_input])
    given, call = sample.constructor_input, sample.forward_input
    return info.module_cls(*given.args, **given.kwargs).to(dtype).eval(), (call.args, call.kwargs)


def varied(given: Any, choose: random.Random) -> Any:
    """Return a case in which the axes of one length are longer, and one integer may be larger."""
    leaves = pytree.tree_leaves(given)
    lengths = sorted({n for x in leaves if torch.is_tensor(x) for n in x.shape if n > 1})
    length, more = choose.choice(lengths or [0]), choose.choice([1, 2, 6, 33])
    number = choose.choice([x for x in leaves if type(x) is int] + [None] * 2)

    def longer(x: Any) -> Any:
        if type(x) is int:
            return x + more if x == length else x + (x == number)
        for axis in range(x.dim()) if torch.is_tensor(x) and x.layout == torch.strided else ():
            if x.shape[axis] == length > 1:
                x = x.index_select(axis, torch.arange(length + more) % length)
        return x

    return pytree.tree_map(longer, given)


def outcome(function: Callable[..., Any], given: Any) -> list[Any]:
    """Return the results, and the arguments as the call left them."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, copy.deepcopy, given)
    torch.manual_seed(0)
    leaves = pytree.tree_leaves([function(*args, **kwargs), args, kwargs])
    return [x for x in leaves if isinstance(x, torch.Tensor | int | float)]


def compare(found: list[Any], wanted: list[Any], dtype: torch.dtype) -> None:
    for mine, theirs in zip(found, wanted, strict=True):
        bound = max(TOLERANCES.get(kind, 1e-4) for kind in (dtype, getattr(theirs, "dtype", dtype)))
        bound *= torch.as_tensor(theirs).is_floating_point() or torch.as_tensor(theirs).is_complex()
        torch.testing.assert_close(mine, theirs, rtol=bound, atol=bound, equal_nan=True)
        if torch.is_tensor(theirs) and theirs.layout == torch.strided and theirs.numel():
            each = zip(mine.stride(), theirs.stride(), theirs.shape, strict=True)
            assert all(a == b for a, b, n in each if n > 1), f"strides {mine.stride()}"


def verdict(
    info: Any, dtype: torch.dtype, choose: random.Random, dynamic: bool
) -> tuple[str, object]:
    try:
        function, given = case_of(info, dtype, choose)
        cases, wanted = [given], outcome(function, given)
    except Exception as error:
        return "no case", error
    for _ in range(_VARIATIONS * dynamic):
        with contextlib.suppress(Exception):  # the operator may not take such a case
            wanted += outcome(function, other := varied(given, choose))
            cases.append(other)
    graphs = []

    def counting(graph: Any, examples: Any) -> Any:
        graphs.append(graph)
        return backend(graph, examples, {"threads": 1})

    torch.compiler.reset()
    getattr(backend, "reset", list)()
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours = torch.compile(lambda *a, **k: function(*a, **k), backend=counting, dynamic=dynamic)
        try:
            found = [x for case in cases for x in outcome(ours, case)]
        except Exception as error:
            return "crashed", repr(error)
    try:
        compare(found, wanted, dtype)
    except (AssertionError, ValueError) as error:
        return "wrong", error
    if eager := [each.message for each in caught if each.category is tw.TilewrightWarning]:
        return "partly eager", eager[0]
    return "right" if graphs else "not captured by Dynamo", ""


def verdicts(info: Any, seed: int, dynamic: bool) -> Iterator[tuple[str, str]]:
    choose = random.Random(f"{seed} {name_of(info)}")
    taken = info.supported_dtypes("cpu") if hasattr(info, "sample_inputs") else info.dtypes
    others = [getattr(torch, name) for name in OTHER_TYPES.split() if getattr(torch, name) in taken]
    for dtype in [torch.float32] * (torch.float32 in taken) + choose.sample(others, bool(others)):
        torch.manual_seed(seed)
        kind, why = verdict(info, dtype, choose, dynamic)
        yield kind, f"{name_of(info)} {dtype}: {' '.join(str(why).split())[:240]}"


def isolated(info: Any, seed: int, dynamic: bool) -> list[tuple[str, str]]:
    """Run an operator's cases in a process of their own, which a crash may end."""
    mine, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(list(verdicts(info, seed, dynamic)))
    )
    child.start()
    child.join(PATIENCE)
    child.kill()
    return mine.recv() if mine.poll() else [("crashed", f"{name_of(info)}: exit {child.exitcode}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1, help="of the operators and modules")
    parser.add_argument("--dynamic", action="store_true", help="leave the sizes free")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    # The values of an empty tensor are arbitrary.
    infos = [info for info in (*op_db, *module_db) if "empty" not in info.name]
    first = next(info for info in infos if info.name == "addmm")
    list(verdicts(first, 0, options.dynamic))  # loads what all need
    gc.freeze()  # or each child would copy the whole heap as it collects
    choose, counts = random.Random(options.seed), Counter[str]()
    for info in choose.sample(infos, round(options.share * len(infos))):
        if name_of(info) in options.names or not options.names:
            for kind, line in isolated(info, options.seed, options.dynamic):
                counts[kind] += 1
                print(f"{kind}: {line}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))


if __name__ == "__main__":
    main()

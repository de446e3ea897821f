"""Device planning, which needs no GPU."""

import numpy as np
import pytest

import tilewright as tw
from tests import networks
from tests.ir.test_graph import X, module_of, number, tripling
from tests.networks import Net
from tilewright.compiler.compilation import Compilation
from tilewright.ir import (
    BlockBuilder,
    TensorType,
    Var,
    VirtualDevice,
    device_copy,
    device_map,
    evaluate,
    on_device,
    structural_hash,
    verify,
)
from tilewright.ir.graph import Call, If, Intrinsic, Tuple, device_of
from tilewright.ir.traverse import arguments, bindings, graph_functions
from tilewright.ops import elementwise as ew
from tilewright.options.settings import Settings
from tilewright.transform.devices.plan_devices import plan_devices

CPU, GPU = VirtualDevice("cpu"), VirtualDevice("cuda")


def calls(module):
    every = (b for f in graph_functions(module).values() for b in bindings(f.body))
    return [binding for binding in every if isinstance(binding.node, Call)]


def story(module):
    """Each call, with the kind of device that its result is on."""
    return [f"{b.node.op.name.lower()}@{b.var.type.device.kind}" for b in calls(module)]


def planned(module, *inputs, default=CPU):
    """The plan, once it is seen to be whole, to mean the same, and to be its own plan."""
    plan = plan_devices(module, default)
    verify(plan)
    np.testing.assert_equal(evaluate(plan, *inputs), evaluate(module, *inputs))
    assert structural_hash(plan_devices(plan, default)) == structural_hash(plan)
    for binding in calls(plan):
        sources = {a.type.device for a in arguments(binding.node) if isinstance(a, Var)}
        if binding.node.op is Intrinsic.DEVICE_COPY:
            assert binding.var.type.device not in sources
        elif hasattr(binding.node.op, "define"):
            assert sources <= {binding.var.type.device}
    return plan


def test_a_pin_spreads_both_ways_as_far_as_a_copy():
    def body(bb, x):
        pinned = bb.emit(ew.exp(bb.emit(on_device(bb.emit(ew.relu(x)), GPU))))
        return bb.emit(ew.negative(bb.emit(device_copy(pinned, CPU))))

    assert story(planned(module_of(body), X)) == [
        *("device_copy@cuda", "relu@cuda", "exp@cuda", "device_copy@cpu", "negative@cpu")
    ]


def test_what_no_pin_reaches_gets_the_default_and_a_value_is_copied_once():
    module = module_of(lambda bb, x: bb.emit(ew.add(bb.emit(ew.exp(x)), bb.emit(ew.relu(x)))))
    assert story(planned(module, X)) == ["exp@cpu", "relu@cpu", "add@cpu"]
    assert story(planned(module, X, default=GPU)) == [
        *("device_copy@cuda", "exp@cuda", "relu@cuda", "add@cuda", "device_copy@cpu")
    ]


def test_a_needless_copy_is_dropped():
    module = module_of(lambda bb, x: bb.emit(ew.exp(bb.emit(device_copy(x, CPU)))))
    assert story(planned(module, X)) == ["exp@cpu"]


def test_partial_pins_add_up():
    def body(bb, x):
        value = bb.emit(ew.exp(x), "value")
        bb.emit(on_device(value, VirtualDevice("cuda", target="sm_80")))
        return bb.emit(on_device(value, VirtualDevice(index=1, scope="texture")))

    module = module_of(body)
    (value,) = (b.var for b in calls(planned(module, X)) if b.var.name == "value")
    assert value.type.device == VirtualDevice("cuda", 1, "sm_80", "texture")
    with pytest.raises(tw.TilewrightError, match="placed on cuda:1:sm_80:texture"):
        tw.build(module, target="cuda:sm_80")


def test_two_pins_of_one_value_are_both_named_even_through_a_tuple():
    def body(bb, x):
        value = bb.emit(ew.exp(x))
        bb.emit(on_device(value, CPU), "first")
        return bb.emit(on_device(bb.fields(bb.emit(Tuple((x, value))))[1], GPU), "second")

    with pytest.raises(tw.TilewrightError, match=r"both cpu \(.*'first'\) and cuda \(.*'second'\)"):
        tw.build(module_of(body), target="cuda:sm_90")


def test_a_loop_in_a_branch_stays_on_its_device_and_the_host_reads_only_conditions():
    def body(bb, x):
        value = bb.emit(on_device(bb.emit(ew.relu(x)), GPU))
        grown = bb.block(lambda: tripling(bb, value, number(100))[0])
        return bb.emit(If(bb.emit(ew.less(number(0), value)), grown, bb.block(lambda: value)))

    assert story(planned(module_of(body, TensorType(())), np.float32(2))) == [
        *("device_copy@cuda", "relu@cuda", "less@cuda", "device_copy@cpu"),
        *("less@cuda", "device_copy@cpu", "multiply@cuda", "device_copy@cpu"),
    ]


def with_a_function_on_the_gpu():
    bb, x, y = BlockBuilder(), Var("x", TensorType((2, 3))), Var("y", TensorType((2, 3)))
    with bb.function("square", [y], GPU) as square:
        bb.output(bb.emit(ew.multiply(y, y), "product"))
    with bb.function("main", [x], CPU):
        squared = bb.emit(Call(square, (bb.emit(ew.relu(x), "before"),)), "called")
        bb.output(bb.emit(on_device(bb.emit(ew.exp(squared), "after"), GPU), "pinned"))
    return bb.module()


def test_scope_tells_the_device_before_any_plan():
    devices = {key.name: d.kind for key, d in device_map(with_a_function_on_the_gpu()).items()}
    on_gpu = {"square", "y", "product", "called", "after", "pinned", "main"}
    assert devices == dict.fromkeys(on_gpu, "cuda") | {"x": "cpu", "before": "cpu"}


def test_a_function_keeps_its_device_when_it_is_planned_and_when_it_is_inlined():
    module = with_a_function_on_the_gpu()
    assert story(planned(module, X)) == [
        *("multiply@cuda", "relu@cpu", "device_copy@cuda", "square@cuda", "exp@cuda"),
        "device_copy@cpu",
    ]
    tasks = Compilation(module, Settings.of("cuda:sm_90", place={"*": "cpu"})).tasks
    assert [task.device for task in tasks] == ["cpu", "cuda"]


def placed_nodes(model, **place):
    fused = Compilation(tw.from_onnx(model), Settings.of("cuda:sm_90", place=place)).fused
    assert structural_hash(plan_devices(fused, GPU)) == structural_hash(fused)
    kernels = (b for b in calls(fused) if b.node.op is Intrinsic.CALL_TIR)
    return [
        (device_of(b.var) == "cuda", *dict.fromkeys(n.partition("_")[0] for n in b.origin))
        for b in kernels
    ]


def test_nodes_are_placed_by_type_or_name_and_fusion_stays_within_a_device():
    net = Net()
    model = net.model(net.Tanh(net.Relu(net.linear(net.input(8, 8), 8, 8))))
    assert placed_nodes(model) == [(True, "MatMul", "Add", "Relu", "Tanh")]
    apart = [(True, "MatMul", "Add"), (False, "Relu"), (True, "Tanh")]
    assert placed_nodes(model, relu="cpu") == placed_nodes(model, Relu_2="cpu") == apart
    only = placed_nodes(model, **{"*": "cpu", "MatMul": "cuda"})
    assert only == [(True, "MatMul"), (False, "Add", "Relu", "Tanh")]


@pytest.mark.parametrize(
    ("target", "place", "message"),
    [
        ("cuda:sm_90", {"Relu": "cpu", "Relu_2": "cuda"}, r"Relu=cpu.*Relu_2=cuda"),
        ("cuda:sm_90", {"Softmx": "cpu"}, "Did you mean 'Softmax'"),
        ("cuda:sm_90", {"Relu": "tpu"}, "no device 'tpu'"),
        ("host", {"Relu": "cuda"}, "Add --target cuda"),
        ("cuda:sm_9", {}, "Did you mean 'cuda:sm_90'"),
    ],
)
def test_a_placement_that_cannot_hold_says_why(target, place, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.build(tw.from_onnx(networks.mlp()), target=target, place=place)


def test_a_kernel_with_no_gpu_rule_goes_to_the_cpu_and_the_build_says_so():
    net = Net()
    model = net.model(net.Exp(net.Atan(net.Relu(net.input(4, 9)))))
    assert placed_nodes(model) == [(True, "Relu"), (False, "Atan"), (True, "Exp")]
    with pytest.warns(tw.TilewrightWarning, match="no GPU rule, and run on the CPU: .*atan"):
        tw.build(tw.from_onnx(model), target="cuda:sm_90")
    with pytest.raises(tw.TilewrightError, match=r"Atan=cuda.*no GPU rule covers"):
        placed_nodes(model, Atan="cuda")

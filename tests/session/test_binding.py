"""A binding reads and writes the caller's memory, as ONNX Runtime's does."""

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from tests.frontend.test_reading import named
from tests.networks import Net, assert_close
from tilewright.runtime.context import Context

W = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def opened():
    """The product reads all of a row before it writes any, and the sum reads the product."""
    net = Net()
    y = net.MatMul(x := net.input("n", 8), W)
    model = named(net, y=y, z=net.Add(net.MatMul(y, W), x), found=net.NonZero(x))
    return tw.InferenceSession(model.SerializeToString())


def rows(count=40):
    return np.random.default_rng(count).standard_normal((count, 8), np.float32)


def place(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def test_kernels_write_into_bound_memory_and_see_changes_to_the_inputs(monkeypatch):
    session, x, written, addresses = opened(), rows(), [], Context._addresses
    spy = lambda self, tensors: written.append(addresses(self, tensors)) or written[-1]  # noqa: E731
    monkeypatch.setattr(Context, "_addresses", spy)
    y, z = np.empty_like(x), tw.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", *place(x))
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", *place(y))
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding, tw.RunOptions())
        assert_close([y, z.numpy()], [x @ W, x @ W @ W + x])
        assert written[-1][:3] == [x.ctypes.data, y.ctypes.data, z.data_ptr()]
    assert [each.data_ptr() for each in binding.get_outputs()] == [z.data_ptr(), y.ctypes.data]


def test_an_output_without_memory_gets_new_memory_in_each_run():
    session, results = opened(), []
    binding = tw.IOBinding(session)
    binding.bind_output("y")
    for x in rows(3), rows(5), np.asfortranarray(rows(5)) * 2:
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        results.append((binding.get_outputs()[0], binding.copy_outputs_to_cpu()[0], x @ W))
    for value, copy, expected in results:
        assert_close([value.numpy(), copy], [expected, expected])


@pytest.mark.parametrize("shift", [0, 1, 39])
def test_an_output_may_overlap_an_input(shift):
    session, memory, x = opened(), np.zeros((80, 8), "float32"), rows()
    memory[:40], y, z = x, memory[shift : shift + 40], np.empty_like(x)
    binding = session.io_binding()
    binding.bind_cpu_input("x", memory[:40])
    binding.bind_output("y", *place(y))
    binding.bind_output("z", *place(z))
    session.run_with_iobinding(binding)
    assert_close([y, z], [x @ W, x @ W @ W + x])


def test_it_takes_odd_addresses_shapes_from_data_and_onnx_runtimes_values():
    session, x = opened(), np.maximum(rows(), 0)
    y = np.ndarray(x.shape, "float32", np.zeros(x.nbytes + 1, "uint8"), 1)
    found = np.zeros((2, np.count_nonzero(x)), "int64")
    binding, wrapped = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    binding.bind_ortvalue_input("x", wrapped(x))
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("found", wrapped(found))
    session.run_with_iobinding(binding)
    assert_close([y, found], [x @ W, np.int64(np.nonzero(x))])


def test_a_mistake_is_named_and_no_memory_beyond_a_buffer_is_written():
    session, memory = opened(), np.zeros((60, 8), "float32")
    binding, address = session.io_binding(), memory.ctypes.data
    binding.bind_cpu_input("x", rows())
    with pytest.raises(tw.TilewrightError, match="no outputs"):
        session.run_with_iobinding(binding)
    for dtype, shape in ("float32", (39, 8)), ("int32", (40, 8)), ("float32", (320,)):
        binding.bind_output("y", "cpu", 0, dtype, shape, address)
        with pytest.raises(tw.TilewrightError, match=r"'y' is float32 \[40, 8\], but is bound"):
            session.run_with_iobinding(binding)
        assert not memory[shape[0] :].any()
    binding.bind_output("z")
    wrong = {
        "no output 'w'": lambda: binding.bind_output("w"),
        "no input 'y'": lambda: binding.bind_cpu_input("y", memory),
        "runs on the CPU": lambda: binding.bind_output("y", "cuda"),
        "element type is None": lambda: binding.bind_output("y", buffer_ptr=address),
        "shape is": lambda: binding.bind_input("x", "cpu", 0, np.float32, ["n", 8], address),
        "buffer_ptr is 0": lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 8], 0),
        "needs an OrtValue": lambda: binding.bind_ortvalue_output("y", [0]),
        "no value yet": binding.get_outputs,
        "not this session's": lambda: opened().run_with_iobinding(binding),
        "not Tilewright's": lambda: tw.IOBinding(None),
        "missing: 'x'": lambda: (
            binding.clear_binding_inputs(),
            session.run_with_iobinding(binding),
        ),
    }
    for problem, call in wrong.items():
        with pytest.raises(tw.TilewrightError, match=problem):
            call()


def test_a_value_answers_as_onnx_runtimes_does():
    questions = "shape data_type element_type data_ptr device_name tensor_size_in_bytes is_tensor"
    for x in rows(3), np.array(True), np.ones(2):
        ours, theirs = (each.OrtValue.ortvalue_from_numpy(x) for each in (tw, onnxruntime))
        for name in questions.split():
            assert getattr(ours, name)() == getattr(theirs, name)()
    ours.update_inplace(np.array([3.0, 4.0]))
    assert x.tolist() == np.asarray(ours).tolist() == [3, 4]
    with pytest.raises(tw.TilewrightError, match="same type and size"):
        ours.update_inplace(np.ones(3))
    (y,) = opened().run_with_ort_values(["y"], {"x": tw.OrtValue.ortvalue_from_numpy(rows())})
    assert_close([y.numpy()], [rows() @ W])

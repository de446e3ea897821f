import array

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.base.dtypes import numpy_type
from tilewright.runtime.feeds import dense

VALUES = np.arange(4, dtype="float32")


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = VALUES.__dlpack__, VALUES.__dlpack_device__


@pytest.mark.parametrize("given", [OnlyDLPack(), memoryview(VALUES), array.array("f", range(4))])
def test_a_buffer_or_a_dlpack_tensor_is_taken_without_a_copy(given):
    net = Net()
    model = tw.build(tw.from_onnx(net.model(net.Neg(net.input(4)))))
    np.testing.assert_array_equal(model(given)[0], -VALUES)
    first, second = (dense(model.inputs[0], given) for _ in "ab")
    assert np.shares_memory(first, second)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_torch_tensor_is_taken_however_it_is_held(dtype):
    torch = pytest.importorskip("torch")
    net = Net()
    model = tw.build(tw.from_onnx(net.model(net.Neg(net.input(2, 2, dtype=numpy_type(dtype))))))
    x = torch.arange(4, dtype=getattr(torch, dtype)).reshape(2, 2)
    for given in (x, x.t(), x[:1].expand(2, 2), torch.nn.Parameter(x) * 2, torch._neg_view(x)):
        assert model(given)[0].astype(float).tolist() == (-given).tolist()
    assert dense(model.inputs[0], x).ctypes.data == x.data_ptr()
    with pytest.raises(tw.TilewrightError, match="cannot be read"):
        model(x.to("meta"))

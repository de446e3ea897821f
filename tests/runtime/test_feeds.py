import array

import numpy as np
import pytest

import tilewright as tw
from tests.networks import Net
from tilewright.runtime.feeds import dense

VALUES = np.arange(4, dtype="float32")


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = VALUES.__dlpack__, VALUES.__dlpack_device__


@pytest.mark.parametrize("given", [OnlyDLPack(), memoryview(VALUES), array.array("f", range(4))])
def test_a_buffer_or_a_dlpack_tensor_is_taken_without_a_copy(given):
    net = Net()
    model = tw.build(tw.from_onnx(net.model(net.Neg(net.input(4)))))
    np.testing.assert_array_equal(model(given)[0], -VALUES)
    first, second = (dense(model.inputs[0], VALUES.dtype, given) for _ in "ab")
    assert np.shares_memory(first, second)

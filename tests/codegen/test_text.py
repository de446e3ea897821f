from tilewright.codegen.text import literal


def test_the_two_zeros_keep_their_own_spellings():
    plus, minus = "0x0000000000000000", "0x8000000000000000"
    assert [literal(zero, "float32") for zero in (0, -0.0, 0.0, -0.0)] == [plus, minus] * 2

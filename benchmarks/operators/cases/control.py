"""Cases of branches, loops and sequences. A sequence is made and read within its model."""

from onnx.parser import parse_graph

from benchmarks.operators.case import Case, Node, integers, normal

ROWS, TOKENS = normal("64 t512"), normal("1 t128 768")
PIECES = Node("SplitToSequence", ROWS, 8)
_DECAY = """step (int64 turn, bool go, float[?, ?] x) => (bool again, float[?, ?] y) {
    again = Identity(go)
    bent = Tanh(x)
    y = Add(bent, x)
}"""
_WRITE_ROW = """step (int64 turn, bool go, float[?, ?] x) => (bool again, float[?, ?] y)
    <int64[2] square = {1, 1}> {
    again = Identity(go)
    place = Reshape(turn, square)
    row = GatherND(x, place)
    bent = Tanh(row)
    y = ScatterND(x, place, bent)
}"""
_RUNNING = """step (float[256] sum, float[256] x) => (float[256] next, float[256] y) {
    added = Add(sum, x)
    next = Tanh(added)
    y = Mul(next, x)
}"""
_EACH = "each (float[?, ?] x) => (float[?, ?] y) { y = Relu(x) }"


def _joined(sequence: Node) -> Case:
    return Case(f"ConcatFromSequence/{sequence.op}", sequence, axis=0)


CASES = [
    Case(
        "If",
        Node("Greater", Node("ReduceMax", ROWS, keepdims=0), 0.0),
        then_branch=parse_graph("yes () => (float[?, ?] y) { y = Tanh(v0) }"),  # v0 is the input
        else_branch=parse_graph("no () => (float[?, ?] z) { z = Abs(v0) }"),
    ),
    Case("Loop", 100, True, normal("n8 256"), body=parse_graph(_DECAY)),
    Case("Loop/scatter", 250, True, normal("t1000 256"), body=parse_graph(_WRITE_ROW)),
    Case(
        "Scan",
        normal("256"),
        normal("t500 256"),
        body=parse_graph(_RUNNING),
        num_scan_inputs=1,
        outputs=2,
    ),
    Case("SequenceAt", PIECES, integers("", 8)),
    Case("SequenceLength", PIECES),
    _joined(PIECES),
    _joined(Node("SequenceConstruct", TOKENS, TOKENS, TOKENS)),
    _joined(Node("SequenceInsert", Node("SequenceInsert", Node("SequenceEmpty"), TOKENS), TOKENS)),
    _joined(Node("SequenceErase", PIECES, 2)),
    _joined(Node("SequenceMap", PIECES, body=parse_graph(_EACH))),
]

"""A recorded table stands in for a task's rule and for the machine."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from benchmarks import models
from tilewright.compiler.tasks.features import Features
from tilewright.schedule.knobs import ALGORITHM, Chooser, Knob
from tilewright.tuner.search.candidates import Candidate

FOLDER = models.FOLDER / "tables"
TASKS = {
    "resnet50.conv_25": "1×1 convolution, 7×7 map",
    "resnet50.conv_19": "3×3 convolution (Winograd), 14×14 map",
    "resnet50.conv_6": "1×1 convolution with a residual",
    "minilm.matmul_2": "matmul with GELU",
    "minilm.matmul_peak_scale_matmul": "attention",
    "minilm.mean_mean_1": "layer norm",
    "mobilenetv2.conv_7": "depthwise convolution",
    "mobilenetv2.conv_16": "expanding convolution",
    "resnet50.conv_2": "3×3 convolution (Winograd), 56×56 map",
    "resnet50.conv_18": "1×1 convolution, 14×14 map",
    "resnet50.conv_22": "3×3 convolution, stride 2",
    "minilm.matmul_3": "deep matmul",
    "minilm.mean_mean": "embedding and layer norm",
    "mobilenetv2.conv_4": "depthwise convolution, stride 2",
    "mobilenetv2.conv_27": "projecting convolution",
    "mobilenetv2.conv_3": "shallow convolution, 112×112 map",
}
_ABSENT = 4.0  # how far a schedule that lacks a knob is from any value of it


@dataclass
class Table:
    name: str
    features: Features
    candidates: list[Candidate]  # the default first
    scores: dict[str, list[float]]  # by fingerprint, from separate timings

    @staticmethod
    def load(name: str) -> "Table":
        fields = json.loads((FOLDER / f"{name}.json").read_text())
        rows = fields.pop("candidates")
        return Table(candidates=[Candidate(**row) for row in rows], **fields)

    def save(self) -> None:
        (FOLDER / f"{self.name}.json").write_text(json.dumps(asdict(self), default=list))

    def add(self, candidate: Candidate, score: float) -> None:
        if candidate.fingerprint not in self.scores:
            self.candidates.append(candidate)
        self.scores.setdefault(candidate.fingerprint, []).append(score)

    def score(self, candidate: Candidate) -> float:
        """Return the mean. A shared machine has two speeds, and a median leaps between them."""
        return statistics.geometric_mean(self.scores[candidate.fingerprint])

    def best(self) -> float:
        return min(map(self.score, self.candidates), default=math.inf)

    def resolve(self, chooser: Chooser) -> Candidate:
        """Return the recorded schedule that is nearest to what the chooser picks."""
        gaps, asked = np.zeros(len(self.candidates)), set[str]()
        while True:
            nearest = self.candidates[gaps.argmin()]
            name = next((name for name in nearest.knobs if name not in asked), None)
            if name is None:
                return nearest
            asked.add(name)
            gaps += self._gaps(name, chooser(name, nearest.options[name], nearest.defaults[name]))

    @cached_property
    def _known_gaps(self) -> dict[tuple[str, Knob], np.ndarray]:
        return {}

    def _gaps(self, name: str, wanted: Knob) -> np.ndarray:
        def gap(value: Knob | None) -> float:
            if value is None:
                return _ABSENT
            if isinstance(value, bool | str) or isinstance(wanted, str):
                return (value != wanted) * (100 if name == ALGORITHM else 1)
            return abs(math.log2(value / wanted))

        if (name, wanted) not in self._known_gaps:
            each = [gap(candidate.knobs.get(name)) for candidate in self.candidates]
            self._known_gaps[name, wanted] = np.array(each)
        return self._known_gaps[name, wanted]

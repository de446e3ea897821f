"""A stream gives one random operator its keys. A kernel hashes a key into random numbers.

The first key of a run is the stream's `start`, plus that run's entropy unless the stream is seeded.
Each later key, as in the next turn of a loop, is `KEY_STEP` further on. Keys wrap at 64 bits.
"""

import hashlib
from dataclasses import dataclass

KEY_STEP = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio, whose multiples keep furthest apart


@dataclass(frozen=True)
class Stream:
    number: int  # unique among the module's streams
    seed: float | None = None

    @property
    def start(self) -> int:
        """Return an offset that depends on nothing but the seed, if there is one."""
        name = f"stream {self.number}" if self.seed is None else f"seed {self.seed + 0.0}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])

    def key(self, draws: int, entropy: int) -> int:
        """Return the next key of a run with this entropy, after `draws` earlier keys."""
        return (self.start + draws * KEY_STEP + (entropy if self.seed is None else 0)) % (1 << 64)

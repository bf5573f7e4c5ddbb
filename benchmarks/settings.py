"""The benchmarks' flags."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.backends.loading import DEFAULT_MODEL
from cpsbs_jax.checked import Checked, option
from cpsbs_jax.text.lines import read_segments

OURS = ("beam", "cpsbs", "calibrated", "pivotal")
PEERS = ("transformers", "ctranslate2")


@dataclasses.dataclass(frozen=True)
class Settings(Checked):
    benchmark: Sequence[str] = option(("decoding",), list, "Which benchmarks to run.")
    input: str | None = option(None, str, "Source sentences. The first lines are used.")
    references: str | None = option(None, str, "agreement, memory: their references.")
    model: str = option(DEFAULT_MODEL, str, "A T5 checkpoint.")
    random_weights: bool = option(False, bool, "decoding: t5-small's shapes; no input or download.")
    systems: Sequence[str] = option(
        OURS + PEERS, list, "decoding, profile: our methods, and the peers."
    )
    ks: Sequence[str] = option(("10", "50"), list, "decoding, profile, selection: the widths.")
    rows: int = option(300, int, "decoding, profile: sentences × K.", 1)
    steps: int = option(32, int, "decoding, profile: the fixed number of steps.", 1)

    def sentences(self, count: int, name: str = "input") -> list[str]:
        if not getattr(self, name):
            raise ValueError(f"this benchmark needs --{name}")
        return [line for line in read_segments(getattr(self, name)) if line.strip()][:count]

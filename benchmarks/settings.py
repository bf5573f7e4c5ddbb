"""The benchmarks' flags."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.data.tables import read_table
from cpsbs_jax.engines.loading import DEFAULT_MODEL
from cpsbs_jax.text.lines import read_parallel, read_segments

OURS = ("beam", "cpsbs", "calibrated", "pivotal", "pivotal@transformers")
PEERS = ("transformers", "ctranslate2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    benchmark: Sequence[str] = option(("decoding",), list, "Which benchmarks to run.")
    input: str | None = option(None, str, "Source sentences. The first lines are used.")
    references: str | None = option(None, str, "Their references.")
    questions: str | None = option(None, str, "WebQuestions, as JSON.")
    sums: str | None = option(None, str, "SVAMP, as JSON.")
    folder: str = option("runs/benchmarks", str, "Where a long benchmark keeps what it has done.")
    model: str = option(DEFAULT_MODEL, str, "A T5 checkpoint; for decoding, a causal one too.")
    random_weights: bool = option(False, bool, "decoding: t5-small's shapes; no input or download.")
    systems: Sequence[str] = option(
        OURS + PEERS, list, "decoding, profile: our methods, and the peers."
    )
    ks: Sequence[str] = option(("10", "50"), list, "decoding, profile, selection: the widths.")
    only: Sequence[str] = option((), list, "Run only the jobs whose names hold one of these.")
    rows: int = option(300, int, "decoding, profile: sentences × K.", 1)
    steps: int = option(32, int, "decoding, profile: the fixed number of steps.", 1)
    shared_words: int = option(0, int, "decoding: so many words go before every sentence.", 0)
    beside: str | None = option(None, str, "start_up: the folder of another checkout to time.")
    inputs: int = option(64, int, "versus, versus_verdict: the rows that get a whole budget.", 1)
    first_model: str | None = option(None, str, "versus, versus_verdict: another model for a.")
    unlike_model: str | None = option(None, str, "versus: another one than SmolLM2-360M-Instruct.")

    def wants(self, job: str) -> bool:
        return not self.only or any(part in job for part in self.only)

    def asked(self, count: int) -> list[tuple[str, list[str]]]:
        """The first questions, each with its gold answers."""
        if not self.questions:
            raise ValueError("this benchmark needs --questions")
        return [(row["qText"], row["answers"]) for row in read_table(self.questions)[:count]]

    def sentences(self, count: int, name: str = "input") -> list[str]:
        if not getattr(self, name):
            raise ValueError(f"this benchmark needs --{name}")
        return [line for line in read_segments(getattr(self, name)) if line.strip()][:count]

    def pairs(self, words: range) -> list[tuple[str, str]]:
        """Each source with so many words, and its reference."""
        if not (self.input and self.references):
            raise ValueError("this benchmark needs --input and --references")
        every = zip(*read_parallel([self.input, self.references]), strict=True)
        return [pair for pair in every if len(pair[0].split()) in words and pair[1].strip()]

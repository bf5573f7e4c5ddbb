"""sacrebleu's corpus BLEU and chrF, which pool their counts over all lines."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.text.scripts import composed

_RESAMPLES = 1000


class CorpusScore:
    """One metric of texts that each have references. The lines are resampled with a fixed seed."""

    def __init__(
        self, name: str, tokenize: str, texts: Sequence[str], references: Sequence[list[str]]
    ):
        from sacrebleu.metrics import BLEU, CHRF  # slow to import

        self._metric = BLEU(tokenize=tokenize, force=True) if name == "bleu" else CHRF()
        # A line with fewer references than another has None in the places of those it lacks.
        streams: list[list[str | None]] = [
            [composed(golds[n]) if n < len(golds) else None for golds in references]
            for n in range(max(map(len, references)))
        ]
        outputs = list(map(composed, texts))
        counts = self._metric._extract_corpus_statistics(outputs, streams)  # type: ignore[arg-type]
        self._counts, self.signature = np.array(counts), str(self._metric.get_signature())

    @property
    def score(self) -> float:
        return self._of(self._counts)

    def resampled(self) -> np.ndarray:
        """Its bootstrap scores. Those of two corpora with as many lines are paired."""
        rng, lines = np.random.default_rng(0), len(self._counts)
        picks = (rng.integers(lines, size=lines) for _ in range(_RESAMPLES))
        return np.array([self._of(self._counts[pick]) for pick in picks])

    def _of(self, counts: np.ndarray) -> float:
        return float(self._metric._compute_score_from_stats(counts.sum(axis=0).tolist()).score)


def middle_95(resampled: np.ndarray, lines: int) -> list[float] | None:
    return np.quantile(resampled, [0.025, 0.975]).tolist() if lines > 1 else None

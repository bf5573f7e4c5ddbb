"""Our beam search beside transformers': width 4, scores divided by length, 300 lines."""

import sacrebleu

from benchmarks import systems
from benchmarks.measuring import Row, in_fresh_process
from benchmarks.settings import Settings
from cpsbs_jax.models.checkpoint import Checkpoint


def run(settings: Settings) -> list[Row]:
    sources, references = settings.sentences(300), settings.sentences(300, "references")
    folder = str(Checkpoint.find(settings.model).folder)
    found = {
        name: in_fresh_process(_best, name, folder, sources) for name in ("beam", "transformers")
    }
    return [
        {
            "system": name,
            "BLEU": sacrebleu.corpus_bleu(texts, [references]).score,
            "lines equal to ours": sum(map(str.__eq__, texts, found["beam"])),
        }
        for name, texts in found.items()
    ]


def _best(system: str, folder: str, sources: list[str]) -> list[str]:
    translate = systems.build(system, folder, length_penalty=1.0)
    return [texts[0] for texts in translate(sources, 4, 20, None)]

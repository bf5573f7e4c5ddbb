"""The paths through a vocabulary by which an output could still match a gold answer.

They follow only a text's *skeleton*, which the built-in normal forms leave as it is. So they hold
every right output, and a few wrong ones.
"""

import collections
import unicodedata

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.system import System
from cpsbs_jax.grading.answers import AnswerReader
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.strategies.answer_paths import ANYWHERE, OFF, START, UNKNOWN, Paths
from cpsbs_jax.text.thoughts import COMMON_MARKS, Part

_ARTICLES = "", "a", "an", "the"  # the plain form drops a first one
_MOST_EDGES = 2048  # for one input, besides those that all inputs have
_OPENS_THOUGHT = {mark.text[0] for mark in COMMON_MARKS if mark.ends == Part.ANSWER}

Edge = tuple[int, int, int]  # source, token, target


def skeleton(text: str) -> str:
    """Its letters and digits, with no case or accents. Zeros go too, as 1.50 is 1.5."""
    bare = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return "".join(each for each in bare if each.isalnum() and each != "0")


def can_follow(system: System, options: GradingOptions) -> bool:
    """Whether two texts must have one skeleton to be the same answer."""
    is_built_in = options.normalize in (None, "plain", "lower", "none") and not options.same_answer
    return is_built_in and not any(map(skeleton, system.distribution.stops))


class RightPaths:
    def __init__(self, system: System, options: GradingOptions):
        self._system, self._reader, model = system, AnswerReader(options), system.model
        stop_ends = {stop[-1] for stop in system.distribution.stops}
        self._tokens: dict[str, list[int]] = collections.defaultdict(list)  # by skeleton
        self._common: list[Edge] = []
        for token, piece in enumerate(model.token_bytes):
            text = "" if token in model.eos_ids else piece.decode(errors="replace")
            letters, is_part_of_a_character = skeleton(text), "\ufffd" in text
            # What a token writes may not count, if a stop cuts it or a thought begins in it.
            is_cut_by_a_stop = letters and not stop_ends.isdisjoint(text)
            if is_part_of_a_character or is_cut_by_a_stop or not _OPENS_THOUGHT.isdisjoint(text):
                self._common.append((ANYWHERE, token, UNKNOWN))
            elif letters:
                self._tokens[letters].append(token)
            else:
                self._common.append((ANYWHERE, token, ANYWHERE))
        self._longest = max(map(len, self._tokens), default=0)

    def of(self, example: Example) -> Paths:
        """They say nothing if it has too many answers, or if its outputs may have thoughts."""
        if self._system.may_think(example):
            return self._padded([], [], missed=1)
        golds = map(skeleton, self._reader.golds(example) or [""])
        # A node is the set of what is left to write, of each answer that is still possible.
        nodes = [frozenset(article + gold for gold in golds for article in _ARTICLES)]
        numbers, edges = {nodes[0]: START}, list[Edge]()
        for node in nodes:
            starts = {rest[: n + 1] for rest in node for n in range(min(len(rest), self._longest))}
            for start in sorted(starts & self._tokens.keys()):
                left = frozenset(rest[len(start) :] for rest in node if rest.startswith(start))
                if left not in numbers:
                    numbers[left] = len(nodes)
                    nodes.append(left)
                edges += [(numbers[node], token, numbers[left]) for token in self._tokens[start]]
            if len(edges) > _MOST_EDGES:
                return self._padded([], [], missed=1)
        return self._padded(edges, ["" in node for node in nodes])

    def _padded(self, edges: list[Edge], is_whole: list[bool], missed: float = 0) -> Paths:
        spare = [(OFF, 0, OFF)] * (_MOST_EDGES - len(edges))
        source, token, target = np.array(self._common + edges + spare, np.int32).T
        whole = np.zeros(_MOST_EDGES + 1, bool)
        whole[: len(is_whole)] = is_whole
        return Paths(source, token, target, whole, np.array(missed, np.float32))

"""A model under one distribution: all that decides how likely an output is."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cpsbs_jax.data.example import Example, Form
from cpsbs_jax.engines.input_warnings import InputWarnings
from cpsbs_jax.engines.model import Model, as_ids
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import OutputScorer
from cpsbs_jax.engines.target import check_form, constraint_of, free_target, stop_table
from cpsbs_jax.targets.constraints.tokens import padded
from cpsbs_jax.targets.stop import stop_at
from cpsbs_jax.targets.target import Target
from cpsbs_jax.text.chat import begun_answer
from cpsbs_jax.text.thoughts import NO_THOUGHT, Part, Thought, opens_thought

_ENDING = 12  # tokens of a prompt, which show whether it opens a thought


class System:
    def __init__(self, model: Model, distribution: Distribution, resources: Resources):
        self.model, self.resources, self.is_greedy = model, resources, distribution.is_greedy
        if self.is_greedy:  # the likeliest token is the same at any temperature above 0
            distribution = dataclasses.replace(distribution, temperature=1)
        self.distribution = distribution
        self.model_rows: collections.Counter[int] = collections.Counter()  # decoded, by line
        self._free_target = free_target(model, distribution)
        # Each piece of a long run asks again, and rows often share a few forms.
        build = functools.partial(constraint_of, model=model, distribution=distribution)
        self._constraint_of = functools.lru_cache(maxsize=8)(build)
        self._stop_table = functools.cache(functools.partial(stop_table, model, distribution.stops))

    def read(self, examples: Sequence[Example]) -> list[Example]:
        """The examples with their ids. All are checked, so bad input is refused before decoding."""
        form = self.distribution.form
        if form and any(example.form or example.choices for example in examples):
            raise ValueError(f"give {form.kind}, or a field with each row's own, not both")
        read = list(map(self._read, examples))
        self.target(dataclasses.replace(read[0], form=None) if read else Example(1))
        return read

    def _read(self, example: Example) -> Example:
        if example.form:
            with _about(example):
                check_form(example.form)
        # Listed options are scored, and need room only for themselves.
        model, room = self.model, 0 if example.choices else self.distribution.max_new_tokens
        ids = model.encode_line(example.line, example.prompt or "", room)
        ending = (as_ids(ids) or [])[-_ENDING:] if model.continues_prompt else []
        in_thought = example.thought_end is not None or opens_thought(
            model.tokenizer.decode(ending)
        )
        if (begun := begun_answer(example.prompt)) is not None:
            in_thought = Thought.of(in_thought, example.thought_end).answer(begun) is None
        text = model.source_text(example.question or "")
        return dataclasses.replace(example, ids=ids, text=text, in_thought=in_thought)

    def warnings(self, examples: Sequence[Example]) -> list[str]:
        """About text that the model would not read as its user meant it."""
        warnings = InputWarnings(self.model)
        for example in examples:
            warnings.of_source(example.name, example.prompt or "", example.ids)
        return warnings.messages()

    def thought(self, example: Example) -> Thought:
        """The thought in which this example's stop strings do not count."""
        if not self.distribution.stops or example.stops_in_thought:
            return NO_THOUGHT
        form = example.form or self.distribution.form
        if example.thought_end or not form:
            return example.thought
        # Each mark multiplies a constraint's states, so it follows only those that are in use.
        written = self._prompt(example), str(form.value).replace("\\", "")
        return example.thought.narrowed(
            lambda mark: any(mark in text for text in written) or self._model_shows(mark)
        )

    def may_think(self, example: Example) -> bool:
        """Whether its prompt, the vocabulary or the chat template shows the mark of a thought."""
        prompt = self._prompt(example)
        marks = (mark.text for mark in example.thought.marks if Part.ANSWER in mark[1:])
        is_shown = any(mark in prompt or self._model_shows(mark) for mark in marks)
        return is_shown or example.in_thought or example.thought_end is not None

    def _prompt(self, example: Example) -> str:
        return self.model.tokenizer.decode(as_ids(example.ids) or [])

    @functools.cached_property
    def _model_shows(self) -> Callable[[str], bool]:
        """Whether the vocabulary or the chat template has a mark. Each is searched for once."""
        vocabulary = b"\0".join(self.model.token_bytes).decode(errors="replace")
        text = vocabulary + self.model.tokenizer.template.source
        return functools.cache(lambda mark: mark in text)

    def target(self, example: Example) -> Target:
        """The example's distribution, in the model's tokens."""
        thought, constraint = self.thought(example), None
        if example.form:
            with _about(example):
                # Padded, so that a few compiled loops serve every row.
                constraint = padded(self._constraint_of(example.form, thought))
        elif self.distribution.form:
            constraint = self._constraint_of(self.distribution.form, thought)
        return self._free_target.replace(stop=self._stop_table(thought), constraint=constraint)

    def target_key(self, example: Example) -> tuple[Form | None, Thought]:
        """Equal for examples that have the same target."""
        return example.form, self.thought(example)

    def texts(self, example: Example, outputs: Sequence[tuple[int, ...]]) -> list[str]:
        """Each up to its end token or its stop string."""
        stops, thought = self.distribution.stops, self.thought(example)
        whole = {tokens: self.model.text(tokens) for tokens in set(outputs)}
        kept = {tokens: text[: stop_at(text, stops, thought)] for tokens, text in whole.items()}
        return [kept[tokens] for tokens in outputs]

    def could_give(self, example: Example, tokens: Sequence[int]) -> bool:
        """Whether an output could be just these tokens, if the model gave each of them a chance."""
        limit, model = self.distribution.max_new_tokens, self.model
        if not 0 < len(tokens) <= limit or not all(
            0 <= token < model.vocabulary for token in tokens
        ):
            return False
        return self.target(example).allows(np.array(tokens), model.eos_ids, limit)

    def would_cut(self, example: Example, tokens: Sequence[int]) -> bool:
        """Of an output that it `could_give`: whether only the length limit ends it."""
        beyond = self.distribution.max_new_tokens + 1
        return not self.target(example).allows(np.array(tokens), self.model.eos_ids, beyond)

    @functools.cached_property
    def scorer(self) -> OutputScorer:
        return self.model.scorer(self.distribution, self.resources)


@contextlib.contextmanager
def _about(example: Example) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {example.line}: {error}") from None

"""A job's examples as one model reads them: their ids, and the target that each is drawn from."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import cast

from cpsbs_jax.data.example import Example, Form
from cpsbs_jax.engines.input_warnings import source_warnings
from cpsbs_jax.engines.model import Encoded, Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.target import check_form, constraint_of, free_target, stop_table
from cpsbs_jax.targets.constraints.tokens import padded
from cpsbs_jax.targets.target import Target
from cpsbs_jax.text.chat import begun_answer
from cpsbs_jax.text.thoughts import COMMON_MARKS, NO_THOUGHT, Thought, opens_thought

_ENDING = 12  # tokens of a prompt, which show whether it opens a thought


class Inputs:
    """Making it checks every example, so that a job refuses bad input before it decodes."""

    def __init__(self, model: Model, examples: Sequence[Example], options: DecodeOptions):
        sources = [example.prompt or "" for example in examples]
        thought_end = examples[0].thought_end if examples else None
        self.model, self.options = model.for_sources(sources).showing(thought_end), options
        if options.form and any(each.form or each.choices for each in examples):
            raise ValueError(f"give {options.form.kind}, or a field with each row's own, not both")
        # Listed options are scored, and need room only for themselves.
        room = 0 if any(each.choices for each in examples) else options.max_new_tokens
        self.encoded = self.model.encode_sources(sources, room)
        self.examples = list(map(self._as_read, examples, self.encoded))
        self.warnings = source_warnings(self.model, sources, self.encoded)
        self.model_rows: collections.Counter[int] = collections.Counter()  # decoded, by line
        self.needs_log_probs = False  # a job says so, if bounds on them would not do
        # Each piece of a long run asks again, and rows often share a few forms.
        build = functools.partial(constraint_of, model=self.model, options=options)
        self._constraint_of = functools.lru_cache(maxsize=8)(build)
        self._stop_table = functools.cache(functools.partial(stop_table, self.model, options.stops))
        self._free_target = free_target(self.model, options)
        # What the examples share. `target` gives each its own form and thought.
        first = self.examples[0] if self.examples else Example(1)
        self._common_thought = self.thought(first)
        self.common_target = self._target_for(options.form, self._common_thought)

    def _as_read(self, example: Example, ids: Encoded) -> Example:
        if example.form:
            with _about(example):
                check_form(example.form)
        text, model = self.model.source_text(example.question or ""), self.model
        can_open = model.continues_prompt and isinstance(ids, list)
        ending = model.tokenizer.decode(cast(list[int], ids)[-_ENDING:]) if can_open else ""
        in_thought = example.thought_end is not None or opens_thought(ending)
        if (begun := begun_answer(example.prompt)) is not None:
            in_thought = Thought.of(in_thought, example.thought_end).answer(begun) is None
        return dataclasses.replace(example, text=text, in_thought=in_thought)

    def thought(self, example: Example) -> Thought:
        """The thought in which this example's stop strings do not count."""
        if not self.options.stops:
            return NO_THOUGHT
        if example.thought_end or not (example.form or self.options.form):
            return example.thought
        # Each mark multiplies a constraint's states, so it follows only those that are in use.
        return example.thought.narrowed(lambda mark: mark in self._marks_in_use)

    @functools.cached_property
    def _marks_in_use(self) -> set[str]:
        """Those that the vocabulary, the chat template, a prompt or a constraint names."""
        tokenizer = self.model.tokenizer
        texts = [b"\0".join(self.model.token_bytes).decode(errors="replace")]
        texts += [tokenizer.template.source]
        texts += [tokenizer.decode(ids) for ids in self.encoded if isinstance(ids, list)]
        forms = {self.options.form, *(example.form for example in self.examples)}
        texts += [str(form.value).replace("\\", "") for form in forms if form]
        return {mark.text for mark in COMMON_MARKS if any(mark.text in text for text in texts)}

    def target(self, example: Example) -> Target:
        thought = self.thought(example)
        if example.form is None and thought == self._common_thought:
            return self.common_target
        if example.form is None:
            return self._target_for(self.options.form, thought)
        with _about(example):
            # Padded, so that a few compiled loops serve every row.
            constraint = padded(self._constraint_of(example.form, thought))
        return self._target_for(None, thought).replace(constraint=constraint)

    def _target_for(self, form: Form | None, thought: Thought) -> Target:
        constraint = self._constraint_of(form, thought) if form else None
        return self._free_target.replace(stop=self._stop_table(thought), constraint=constraint)


@contextlib.contextmanager
def _about(example: Example) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {example.line}: {error}") from None

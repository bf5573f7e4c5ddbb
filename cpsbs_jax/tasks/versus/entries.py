"""What each of the two systems is made from."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import References, Sources, examples_of
from cpsbs_jax.engines.input_format import InputFormatKeywords
from cpsbs_jax.engines.loading import check_model, load
from cpsbs_jax.engines.model import Model
from cpsbs_jax.integrations.lm_eval.borrowed import Borrowed
from cpsbs_jax.tasks.versus.options import VersusOptions

_OF_LOAD = {*inspect.signature(load).parameters, *InputFormatKeywords.__annotations__}


class Entry(NamedTuple):
    model: Model
    examples: Sequence[Example] | None
    options: VersusOptions
    task: Borrowed | None = None  # under `lm_eval_task`, once it has given the examples


def entries(
    model: Model,
    sources: Sources | None,
    references: References | None,
    variant: Mapping[str, object],
    given: Mapping[str, object],
) -> tuple[Entry, Entry]:
    """Those of a and b, from the arguments of the call."""
    if not isinstance(variant, Mapping):
        raise ValueError('variant must be a dict of what differs for b, as in {"model": other}')
    options, changes = VersusOptions.of(given), dict(variant)
    other = changes.pop("model", model)
    for name in changes.keys() & (_OF_LOAD - options.options().keys()):
        raise ValueError(f"`load` decides {name}, so give the variant another loaded model")
    if isinstance(sources, Iterator):  # it is read twice
        sources = list(sources)

    def entry(model: object, options: VersusOptions) -> Entry:
        checked = check_model(model)
        return Entry(
            checked, examples_of(sources, references, options.table, checked.chat), options
        )

    return entry(model, options), entry(other, options.varied(changes))

"""What the text-level calls share: sorting their arguments, and running a job to its end."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from cpsbs_jax.backends.loading import check_model
from cpsbs_jax.backends.model import Model
from cpsbs_jax.options import FOR_SAVED_SAMPLES, TableOptions
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.records.reading import Stored, records_from
from cpsbs_jax.records.results import Results
from cpsbs_jax.strategies.named import Method, method_name
from cpsbs_jax.tasks.data import Data, with_ids
from cpsbs_jax.tasks.inputs import References
from cpsbs_jax.tasks.job import Job
from cpsbs_jax.tasks.saved import Saved
from cpsbs_jax.types import Strategy

Record = TypeVar("Record")
Keywords = Mapping[str, object]


def prepare(
    model: Any, sources: object, references: References | None, options: Keywords
) -> tuple[Model, Data, Keywords]:
    """The model, set to chat if the inputs are messages; the inputs; and the other options."""
    check_model(model)
    if sources is None:
        raise ValueError("the sources are missing")
    table, others = _split(options)
    data = Data.of(sources, references, table, model.chat)
    return model.chatting() if data.chat else model, data, others


def prepare_saved(
    model: Model | None,
    sources: object,
    references: References | None,
    samples: Stored[Sample],
    options: Keywords,
) -> tuple[Saved, bool, Keywords]:
    """The samples with their references, whether there are any, and the other options."""
    table, others = _split(options)
    for name in [*["model"] * (model is not None), *others.keys() - set(FOR_SAVED_SAMPLES)]:
        raise ValueError(f"{name} is for sampling, so it does nothing with samples")
    ids = None
    if sources is not None:
        _, _, references, ids, _ = Data.of(sources, references, table, chat=False)
    return Saved.of(records_from(samples), references, ids), references is not None, others


def _split(options: Keywords) -> tuple[TableOptions, Keywords]:
    own = {name: options[name] for name in TableOptions.names() if name in options}
    return TableOptions.of(own), {name: options[name] for name in options if name not in own}


def check_width(methods: Sequence[Method], options: Mapping[str, object]) -> None:
    for method in methods:
        if isinstance(method, Strategy) and options.get("k", method.k) != method.k:
            raise ValueError(
                f"k is {options['k']}, but this {method_name(method)} has k = {method.k}"
            )


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def gather(job: Job[Record], ids: Mapping[int, Any], notes: Sequence[str] = ()) -> Results[Record]:
    records = Results(record for group in with_ids(job, ids)() for record in group)
    for message in [*notes, *job.warnings, *Notices(records).messages()]:
        warnings.warn(message, stacklevel=3)
    return records

"""The one step from a task's name and a model to examples, metrics and settled options."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from cpsbs_jax.common.checked import listed
from cpsbs_jax.common.composed import Composed
from cpsbs_jax.data.choices import Choices
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import cluster_of
from cpsbs_jax.data.fields import Fields
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution
from cpsbs_jax.integrations.lm_eval.decoding import decoding_of
from cpsbs_jax.integrations.lm_eval.metrics import Grader, Name, OfOptions, OfText
from cpsbs_jax.integrations.lm_eval.options import in_use, task_options
from cpsbs_jax.integrations.lm_eval.prompts import Prompts
from cpsbs_jax.integrations.lm_eval.tasks import Document, Tasks
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.words import counted


class Borrowed(NamedTuple):
    examples: list[Example]  # their prompts are token ids, for one model
    settled: dict[str, object]  # options: the distribution, the metrics and their range
    warnings: list[str]
    digest: str  # of the task's settings and code
    files: list[Path]

    def describe(self, notes: Notes) -> None:
        notes.settings["lm_eval_task_sha256"] = self.digest
        notes.depends_on(options=[example.option_ids for example in self.examples])
        notes.files += self.files


def borrow(model: Model, options: Composed) -> Borrowed:
    """All that the task in `options` decides, as lm-eval would have it for this model."""
    given = {name: options.given[name] for name in in_use(options, options.given)}
    prompts, thought_end = Prompts(model), given.get("thought_end")
    template = prompts.chat if model.chat else None
    tasks = Tasks(task_options(options), given.get("limit"), given.get("system"), template)
    documents = [document for rows in tasks.documents.values() for document in rows]
    grouping = tasks.is_group, TableOptions(cluster_field=given.get("cluster_field"))
    examples = [_example(n, each, *grouping) for n, each in enumerate(documents, 1)]
    pairs = zip(examples, documents, strict=True)
    is_generated = _is_generated(tasks)
    if is_generated:
        settled = decoding_of(documents, model, given)
        limit = cast(int, settled["max_new_tokens"])
        examples = [
            _to_generate(*pair, prompts, limit).with_thought_end(thought_end) for pair in pairs
        ]
        warnings = _defaults_in_words(settled, given)
    else:
        _refuse_decoding(options)
        settled, warnings = {"temperature": 0.0}, []
        examples = [_to_score(*pair, prompts) for pair in pairs]
    grader = Grader(tasks, model, listed(settled.get("stop", ())), thought_end)
    names = grader.chosen(given.get("metric"))
    settled["metric"] = [(OfText if is_generated else OfOptions)(grader, name) for name in names]
    if "metric_range" not in given and all(name.is_a_chance for name in names):
        settled["metric_range"] = 0.0, 1.0
    if "margin" in given:
        settled["lower_is_better"] = _is_lower_better(names[0], documents[0], given)
    if prompts.cut:
        warnings.append(
            f"as in lm-eval, {counted(prompts.cut, 'prompt')} lost the first tokens, to fit the "
            f"model's {prompts.positions:,} positions"
        )
    if prompts.drops_system:
        warnings.append("the chat template takes no system message, so as in lm-eval it gets none")
    return Borrowed(examples, settled, warnings, *tasks.definition())


def _is_generated(tasks: Tasks) -> bool:
    kinds = {task.OUTPUT_TYPE: name for name, task in tasks.tasks.items()}
    if len(kinds) > 1:
        raise ValueError(f"{' and '.join(kinds.values())} differ in output_type; run them apart")
    return "generate_until" in kinds


def _refuse_decoding(options: Composed) -> None:
    for name in in_use(options, [*Distribution.options(), "thought_end"]):
        if (name, options.given[name]) != ("temperature", 0):
            raise ValueError(
                f"a multiple_choice task scores its options exactly, so leave {name} out"
            )


def _is_lower_better(name: Name, document: Document, given: dict[str, object]) -> bool:
    """For a verdict. The task says so for most metrics, and the user for any other."""
    is_higher_better = document.task.higher_is_better().get(name.metric)
    if is_higher_better and "lower_is_better" in given:
        raise ValueError(
            f"the task says that more of {name} is better, so leave lower_is_better out"
        )
    return is_higher_better is False or "lower_is_better" in given


def _defaults_in_words(settled: dict[str, object], given: dict[str, object]) -> list[str]:
    sentences = []
    if "temperature" not in given and settled["temperature"] == 0:
        sentences.append(
            "the task is greedy, so these are the figures of one output for each input; "
            "give --temperature for the mean over sampled outputs"
        )
    elif "temperature" not in given:
        sentences.append(f"the temperature is the task's own, {settled['temperature']}")
    others = settled.keys() - given.keys() - {"temperature", "max_new_tokens", "stop", "cut"}
    return sentences + [f"as in lm-eval, {name} is {settled[name]}" for name in sorted(others)]


def _example(line: int, document: Document, is_in_group: bool, table: TableOptions) -> Example:
    """All that does not depend on the model."""
    task, (name, doc_id), doc = document.task, document.key, document.requests[0].doc
    question, golds = task.doc_to_text(doc), listed(task.doc_to_target(doc))
    if task.config.doc_to_choice is not None:
        texts = task.doc_to_choice(doc)
        golds = [_option_text(gold, texts) for gold in golds]
        question = _option_text(question, texts)  # where the options are contexts
    return Example(
        line,
        question=str(question),
        references=list(map(str, golds)),
        id=f"{name}/{doc_id}" if is_in_group else doc_id,
        row={"task": name, "doc_id": doc_id, "doc": doc},
        group=name if is_in_group else None,
        cluster=cluster_of(Fields(doc, f"the doc_id {doc_id} of {name}"), table),
    )


def _option_text(value: object, texts: Sequence[str]) -> object:
    return texts[value] if isinstance(value, int) and 0 <= value < len(texts) else value


def _to_generate(example: Example, document: Document, prompts: Prompts, limit: int) -> Example:
    ids = prompts.to_generate(document.requests[0].args[0], limit)
    return dataclasses.replace(example, prompt=ids, stops_in_thought=True)


def _to_score(example: Example, document: Document, prompts: Prompts) -> Example:
    try:
        pairs = [prompts.to_score(*request.args) for request in document.requests]
    except ValueError as error:
        raise ValueError(f"{example.name}: {error}") from None
    texts = tuple(request.args[1].strip() for request in document.requests)
    choices = Choices(texts, by_letter=all(len(text.strip("()")) == 1 for text in texts))
    return dataclasses.replace(example, prompt=pairs[0][0], choices=choices, option_ids=pairs)

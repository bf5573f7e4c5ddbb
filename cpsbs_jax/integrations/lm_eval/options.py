"""The options that name a task of lm-eval, and those that such a task leaves no room for."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

from cpsbs_jax.common.checked import Checked, listed, option
from cpsbs_jax.common.composed import Composed
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.grading.options import GradingOptions

# The task has its own rows, prompts and grading.
_OBEYED = {"limit", "cluster_field", "system", "thought_end", "metric", "metric_range"}
_DECIDED = {"samples", *TableOptions.options(), *GradingOptions.options()} - _OBEYED


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions(Checked):
    title = "A task of lm-eval"
    lm_eval_task: str | Sequence[str] | None = option(
        None, list, "In place of an input: a task, a group or a tag, or a list of them."
    )
    lm_eval_include: str | os.PathLike[str] | None = option(
        None, str, "A folder with task files of your own."
    )
    num_fewshot: int | None = option(None, int, "The shots, in place of the task's own number.", 0)
    confirm_run_unsafe_code: bool = option(
        False, bool, "Let a task run the code that the model writes, with no sandbox."
    )

    @property
    def names(self) -> list[str]:
        return list(map(os.fspath, listed(self.lm_eval_task or ())))


def task_options(options: Composed) -> TaskOptions:
    """Those among a command's options. It refuses any option that would then do nothing."""
    given = options.given
    task = TaskOptions.of({name: given[name] for name in TaskOptions.options() if name in given})
    if task.names:
        for name in in_use(options, _DECIDED):
            raise ValueError(f"{name} does not go with lm_eval_task, as the task decides that")
    elif task.lm_eval_task is not None:
        raise ValueError("lm_eval_task needs the name of a task")
    else:
        for name in in_use(options, TaskOptions.options()):
            raise ValueError(f"{name} goes with lm_eval_task")
    return task


def in_use(options: Composed, names: Iterable[str]) -> list[str]:
    """Those of the names that the user gave, and not as off."""
    values = {name: options.given.get(name) for name in sorted(names)}
    return [name for name, value in values.items() if value is not None and value is not False]

"""Has lm-eval load its tasks and write their requests, as its own run would."""

import contextlib
import difflib
import importlib.util
import inspect
import io
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from cpsbs_jax.common import storage
from cpsbs_jax.common.printing import prints_to_stderr
from cpsbs_jax.common.users_code import UsersCode
from cpsbs_jax.integrations.lm_eval.options import TaskOptions

if TYPE_CHECKING:
    from lm_eval.api.group import Group
    from lm_eval.api.instance import Instance
    from lm_eval.api.task import Task
    from lm_eval.tasks import TaskManager

INSTALL = "in a clone of the project, run: pip install '.[lm-eval]'"
_REQUEST_OF = {"generate_until": "generate_until", "multiple_choice": "loglikelihood"}


class Document(NamedTuple):
    """One row of a task, with what lm-eval would ask a model about it."""

    task: "Task"
    requests: list["Instance"]  # one to generate, or one for each option

    @property
    def key(self) -> tuple[str, int]:
        return self.task.task_name, self.requests[0].doc_id


class Tasks:
    """The tasks that some options name. What no run of ours could match is refused."""

    def __init__(
        self,
        options: TaskOptions,
        limit: int | None,
        system: str | None,
        chat_template: Callable[..., str] | None,
    ):
        if importlib.util.find_spec("lm_eval") is None:
            raise ValueError(f"lm_eval_task needs the lm-eval package; {INSTALL}")
        with prints_to_stderr(), _seeded():
            manager = _manager(options)
            with failing_as(f"lm-eval cannot load {', '.join(options.names)}"):
                loaded = manager.load(options.names)
            self.tasks: dict[str, Task] = loaded["tasks"]
            self.is_group = bool(loaded["groups"]) or len(self.tasks) > 1
            if not self.tasks:
                raise ValueError(f"{options.names[0]} has no tasks")
            for task in self.tasks.values():
                _check(task, options)
            self.documents = {
                name: _documents(task, options.num_fewshot, limit, system, chat_template)
                for name, task in self.tasks.items()
            }
        for name in loaded["groups"].keys() & set(options.names):
            self._check_mean(loaded["groups"][name])

    def _check_mean(self, group: "Group") -> None:
        sizes = {len(self.documents[task.task_name]) for task in group.get_all_tasks()}
        by_rows = all(mean.weight_by_size for mean in group.aggregate_metric_list or ())
        if len(sizes) > 1 and not by_rows:
            raise ValueError(
                f"{group.name} has weight_by_size: false, and our mean is over rows; name its "
                "tasks in lm_eval_task, which gives the mean of each"
            )

    def definition(self) -> tuple[str, list[Path]]:
        """A digest of the tasks' settings and code, wherever they lie, and the files they read."""
        from lm_eval import __version__

        functions: list[Callable[..., object]] = [type(task) for task in self.tasks.values()]

        def spelled(value: object) -> object:
            if inspect.isfunction(value) or inspect.isclass(value):
                functions.append(value)
                return value.__qualname__
            return getattr(value, "__dict__", None) or str(value)

        settings, files = [], []
        for task in self.tasks.values():
            metadata = dict(task.config.metadata or {})
            files.append(metadata.pop("config_source", ""))
            files += jax.tree.leaves((task.config.dataset_kwargs or {}).get("data_files"))
            config = vars(task.config) | {"metadata": metadata}
            settings.append(json.dumps(config, default=spelled))
        distinct = list(dict.fromkeys(functions))
        sources = [getattr(inspect.getmodule(each), "__file__", None) for each in distinct]
        code = sorted({*map(Path, filter(None, sources)), *UsersCode(distinct).files})
        contents = sorted(storage.digest_files([file]) for file in code)
        digest = storage.digest([__version__, settings, contents])
        return digest, [*code, *(Path(name) for name in files if Path(name).is_file())]


@contextlib.contextmanager
def failing_as(complaint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a task is a program, and can raise anything
        reason = " ".join(str(error).split())
        raise ValueError(f"{complaint}: {type(error).__name__}: {reason}") from error


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their options with the global generators, which lm-eval seeds."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _manager(options: TaskOptions) -> "TaskManager":
    from lm_eval.tasks import TaskManager

    folder = Path(options.lm_eval_include).expanduser() if options.lm_eval_include else None
    if folder and not folder.is_dir():
        raise ValueError(f"lm_eval_include must be a folder, and {folder} is none")
    # Listing lm-eval's own thousands of tasks takes many seconds.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if all(_is_defined(name, manager) for name in options.names):
        return manager
    manager = TaskManager(include_path=folder)
    for name in options.names:
        if name not in manager.all_tasks and not Path(name).is_file():
            close = difflib.get_close_matches(name, manager.all_tasks, 1)
            advice = f"did you mean {close[0]}?" if close else "see lm_eval_include"
            raise ValueError(f"lm-eval has no task {name!r}; {advice}")
    return manager


def _is_defined(name: object, manager: "TaskManager") -> bool:
    """Whether the manager has all of it. A tag could have more tasks elsewhere."""
    if name not in manager.all_groups:
        return name in manager.all_subtasks
    members = manager.task_index[name].cfg.get("task")
    return isinstance(members, list) and all(_is_defined(each, manager) for each in members)


def _check(task: "Task", options: TaskOptions) -> None:
    name = task.task_name
    if task.OUTPUT_TYPE not in _REQUEST_OF:
        raise ValueError(
            f"{name} has the output_type {task.OUTPUT_TYPE}; only {' and '.join(_REQUEST_OF)} fit"
        )
    if getattr(task, "MULTIMODAL", False):
        raise ValueError(f"{name} has images or audio, and only text fits")
    if getattr(task, "UNSAFE_CODE", False) and not options.confirm_run_unsafe_code:
        raise ValueError(
            f"{name} runs the code that the model writes, with no sandbox; "
            "give --confirm_run_unsafe_code to allow that"
        )
    if options.num_fewshot and task.get_config("num_fewshot") == 0:
        raise ValueError(f"{name} sets num_fewshot to 0, and lm-eval then gives it no shots")


def _documents(
    task: "Task",
    shots: int | None,
    limit: int | None,
    system: str | None,
    chat_template: Callable[..., str] | None,
) -> list[Document]:
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    if shots is not None:
        task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    without_progress_bar = contextlib.redirect_stderr(io.StringIO())
    with failing_as(f"lm-eval cannot write the prompts of {task.task_name}"), without_progress_bar:
        task.build_all_requests(
            limit=limit,
            system_instruction=system,
            apply_chat_template=chat_template is not None,
            fewshot_as_multiturn=chat_template is not None,
            chat_template=chat_template,
        )
    documents: dict[int, Document] = {}
    for request in task.instances:
        document = documents.setdefault(request.doc_id, Document(task, []))
        document.requests.append(request)
        is_second_text = request.request_type == "generate_until" and len(document.requests) > 1
        if request.request_type != _REQUEST_OF[task.OUTPUT_TYPE] or is_second_text:
            raise ValueError(
                f"{task.task_name} asks a model for more than one text or choice a row"
            )
    return list(documents.values())

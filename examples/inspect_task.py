"""inspect eval examples/inspect_task.py --temperature 0.7"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

from cpsbs_jax.integrations.inspect_ai import weighted, weighted_generate

QUESTIONS = [
    Sample("What is the capital of France?", target="Paris"),
    Sample("How many legs does a spider have?", target=["8", "eight"]),
    Sample("What colour is a ripe banana?", target="yellow"),
    Sample("What is the opposite of hot?", target="cold"),
]


@task
def questions(model: str = "google/flan-t5-small", k: int = 16) -> Task:
    return Task(
        dataset=QUESTIONS,
        solver=weighted_generate(model, k=k, max_new_tokens=16),
        scorer=weighted(includes()),
    )

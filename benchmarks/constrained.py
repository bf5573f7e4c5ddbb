"""What a constraint costs: for each step, and to prepare a schema of ten fields."""

import functools
from typing import Any

import cpsbs_jax
from benchmarks.measuring import Row, fastest, timed
from benchmarks.rare_events import MODEL
from benchmarks.settings import Settings
from benchmarks.systems import without_end_token
from benchmarks.workloads import SMOL
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.strategies import Pivotal

_K, _PROMPTS = 10, 8
_FIELDS = {
    **{name: {"type": "string"} for name in ("name", "city", "job")},
    **{name: {"type": "integer"} for name in ("age", "children")},
    "height": {"type": "number"},
    "married": {"type": "boolean"},
    "born": {"type": "string", "format": "date"},
    "size": {"enum": ["small", "medium", "large"]},
    "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}


def run(settings: Settings) -> list[Row]:
    model, steps = without_end_token(cpsbs_jax.load(MODEL)), settings.steps
    examples = examples_of(settings.sentences(_PROMPTS)) or []
    requests = [Request(line, 1) for line in range(1, _PROMPTS + 1)]
    # A word for each step, so that both runs take every step with a full beam.
    words: dict[str, Any] = {"regex": f"( [a-z]+){{{steps - 1}}}", "stop": ".", "cut": "wrong"}
    rows: list[Row] = []
    for name, own in {"free step": {}, "constrained step": words}.items():
        inputs = Inputs(model, examples, DecodeOptions(max_new_tokens=steps, **own))
        call = functools.partial(sampler_for(inputs, Pivotal(_K), 1).draw, requests)
        call()
        rows.append({"job": name, "ms": 1000 * fastest(call, 3) / _PROMPTS / steps})
    rows[1]["over free"] = rows[1]["ms"] / rows[0]["ms"]
    schema = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
    prepare = functools.partial(Inputs, cpsbs_jax.load(SMOL), [], DecodeOptions(json_schema=schema))
    return [*rows, {"job": "schema of ten fields, SmolLM2", "ms": 1000 * timed(prepare)[0]}]

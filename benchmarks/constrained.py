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
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.system import System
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
    # A word for each step, so that both runs take every step with a full beam.
    words: dict[str, Any] = {"regex": f"( [a-z]+){{{steps - 1}}}", "stop": ".", "cut": "wrong"}
    rows: list[Row] = []
    for name, own in {"free step": {}, "constrained step": words}.items():
        system = System(model, Distribution(max_new_tokens=steps, **own), Resources())
        read = system.read(examples)
        draw = KeyedSampler(system, Pivotal(_K), read, 1).draw
        call = functools.partial(draw, [Request(example, 1) for example in read], Seeds(0))
        call()
        rows.append({"job": name, "ms": 1000 * fastest(call, 3) / _PROMPTS / steps})
    rows[1]["over free"] = rows[1]["ms"] / rows[0]["ms"]
    schema = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
    system = System(cpsbs_jax.load(SMOL), Distribution(json_schema=schema), Resources())
    prepare = functools.partial(system.read, [])
    return [*rows, {"job": "schema of ten fields, SmolLM2", "ms": 1000 * timed(prepare)[0]}]

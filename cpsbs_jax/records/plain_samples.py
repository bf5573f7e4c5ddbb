"""Independent samples from any other tool: JSON Lines with `texts`, and perhaps an `id`."""

import json
import math

from cpsbs_jax.records.kinds import Hypothesis, Sample

METHOD = "independent"


def plain_sample(line: str, number: int) -> Sample | None:
    """The `number`th such line as a sample, with no probabilities. None for a record of ours."""
    try:
        fields = json.loads(line)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict) or "texts" not in fields or "hypotheses" in fields:
        return None
    texts, own_id = fields["texts"], fields.get("id")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError("its texts are not a list of strings")
    if not isinstance(own_id, str | int | None):
        raise ValueError("its id is neither text nor a whole number")
    log_weight = -math.log(len(texts) or 1)
    hypotheses = [Hypothesis(text, [], -math.inf, -math.inf, log_weight, True) for text in texts]
    return Sample(number, 0, "", METHOD, hypotheses, id=own_id)

"""Files of samples whose outputs and probabilities a test chooses, so that it needs no model."""

import json
import math
from pathlib import Path

from tests.support import records


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def sample_record(line, source, outputs, **fields):
    """One run that found every output. `outputs` is a sure text, or {text: probability}."""
    outputs = {outputs: 1.0} if isinstance(outputs, str) else outputs
    hypotheses = [
        {"text": text, "tokens": [number + 2, 1], "finished": True, "score": None}
        | dict.fromkeys(["log_prob", "model_log_prob", "log_weight"], math.log(chance))
        for number, (text, chance) in enumerate(outputs.items())
    ]
    record = {"format": 1, "line": line, "repeat": 0, "source": source, "method": "pivotal"}
    return record | {"hypotheses": hypotheses, "dropped_mass": None} | fields


def write_run(rows):
    """`rows` are (outputs, gold answer). Gives the flags that name the samples and their table."""
    table = [{"q": f"question {n}", "gold": gold} for n, (_, gold) in enumerate(rows)]
    write_lines("table.jsonl", table)
    samples = [sample_record(n + 1, table[n]["q"], own) for n, (own, _) in enumerate(rows)]
    write_lines("samples", samples)
    return "--samples=samples", "--input=table.jsonl", "--input_field=q", "--references_field=gold"


def succeed(cpsbs, *arguments, output="out"):
    """The records of a command that must succeed."""
    status, _, err = cpsbs(*arguments, f"--output={output}")
    assert status == 0, err
    return records(output)


def refusal(cpsbs, *arguments):
    """The one line of a command that must fail."""
    status, _, err = cpsbs(*arguments)
    assert status == 1 and err.count("\n") == 1, err
    return err


def notes(output="out"):
    return json.loads(Path(f"{output}.run.json").read_text(encoding="utf-8"))


def means(output="out"):
    """The whole corpus's, by metric."""
    return {m["metric"]: m for m in notes(output)["corpus_means"] if "group" not in m}

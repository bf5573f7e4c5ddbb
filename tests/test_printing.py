"""What a user's code prints never lands among the records."""

import json
from pathlib import Path

import pytest

NOISY = """
import os
from cpsbs_jax.strategies import BeamSearch

def say(word):
    print(f"{word}-printed")
    os.write(1, f"{word}-written".encode())

say("import")

def potential(tokens, length, finished):
    say("potential")
    return 0.0

def processor(logits, tokens, length):
    say("processor")
    return logits

class Method(BeamSearch):
    def __post_init__(self):
        say("built")
        super().__post_init__()

    def select(self, *arguments):
        say("traced")
        return super().select(*arguments)
"""
FLAGS = "--potential=noisy:potential", "--processors=noisy:processor", "--method=noisy:Method"


@pytest.mark.parametrize("output", ["--output=-", "--text_output=-"])
def test_standard_output_has_the_records_alone(cpsbs, tiny_folder, output):
    Path("noisy.py").write_text(NOISY)
    sizes = "--k=2", "--max_new_tokens=2"
    status, out, err = cpsbs(
        "sample", f"--model={tiny_folder}", "--input=src", *sizes, *FLAGS, output
    )
    assert status == 0, err
    assert len(out.splitlines()) == 4
    if output == "--output=-":
        assert [json.loads(line)["line"] for line in out.splitlines()] == [1, 2, 3, 4]
    for word in ("import", "potential", "processor", "built", "traced"):
        assert f"{word}-printed" in err and f"{word}-written" in err
    assert "-printed" not in out and "-written" not in out

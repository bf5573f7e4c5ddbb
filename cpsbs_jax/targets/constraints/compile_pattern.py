"""Run as a script: turns a regex or a schema on standard input into an automaton over bytes.

A short pattern can have exponentially many states, and the library cannot be interrupted. So it
runs in a separate process, which `patterns` limits in time, and which limits its own memory.
"""

import json
import sys

_MEMORY_BYTES = 1 << 30
_END = 256


def compile_pattern(request: dict[str, str | int]) -> dict[str, object]:
    from outlines_core import Index, Vocabulary, json_schema

    pattern = request.get("regex")
    if pattern is None:
        # A base model begins with a space, which JSON allows.
        pattern = f" ?(?:{json_schema.build_regex_from_schema(str(request['schema']))})"
    # Without \z the library would drop the longer of a|ab. The line feed before lets ^ match.
    anchored = f"\\n(?m:{pattern})\\z"
    index = Index(anchored, Vocabulary(_END, {bytes([b]): [b] for b in range(_END)}))
    transitions = index.get_transitions()
    if len(transitions) > int(request["most_states"]):
        return {"too_large": True}
    start = transitions.pop(index.get_initial_state())[ord("\n")]
    states = dict.fromkeys([start, *transitions, *index.get_final_states()])
    number = {state: n for n, state in enumerate(states)}
    edges = [
        part
        for state, row in transitions.items()
        for byte, after in row.items()
        if byte != _END and after in number
        for part in (number[state], byte, number[after])
    ]
    final = [number[state] for state in index.get_final_states()]
    return {"states": len(number), "edges": edges, "final": final}


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        answer = compile_pattern(json.load(sys.stdin))
    except (ValueError, TypeError) as error:
        answer = {"error": str(error)}
    sys.stdout.write(json.dumps(answer))

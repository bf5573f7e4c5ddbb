"""A metric that runs a row's tests. It runs what a model wrote, so use it inside a sandbox."""


def passes(text: str, references: list[str], row: dict[str, str]) -> bool:
    try:
        exec(f"{row['prompt']}{text}\n{row['tests']}", {})
    except (Exception, SystemExit):
        return False
    return True

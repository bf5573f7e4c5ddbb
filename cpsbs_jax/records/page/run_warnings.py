"""The warnings at the top of a run's page, which name inputs as its table does."""

from cpsbs_jax.common.line_warnings import Located, input_name, located
from cpsbs_jax.records import folders
from cpsbs_jax.records.by_input import OfInput, RunNotes, is_of_table
from cpsbs_jax.records.notices import Notices


class RunWarnings:
    """Those that the records carry, and those that only the run's notes have."""

    def __init__(self, inputs: list[list[OfInput]], notes: RunNotes):
        is_table = is_of_table(notes)
        records = [record for of_input in inputs for record in of_input]
        of_records = Notices(records, is_table).messages()
        said = {Located.of(warning).message for warning in of_records}
        ids = {record.line: record.id for record in records}
        lines = {str(id): line for line, id in ids.items() if id is not None}

        messages = []
        # For the first input that each of the notes' warnings is about. They name no other.
        self.by_line: dict[int, list[str]] = {}
        stored = notes.get("warnings")
        for warning in stored if isinstance(stored, list) else ():
            parts = Located.of(warning)
            if parts.message in said:
                continue
            line = lines.get(parts.id) if parts.id else parts.line
            if line is None or line not in ids:
                messages.append(warning)
                continue
            name = input_name(line, ids[line], is_table)
            messages.append(located(parts.message, name, parts.others))
            self.by_line.setdefault(line, []).append(folders.without_folders(parts.message))
        self.messages = list(dict.fromkeys(map(folders.without_folders, messages + of_records)))

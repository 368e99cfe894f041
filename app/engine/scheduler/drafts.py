"""Adds rows for draft tokens to a step whose sequences and prompts are settled."""

from collections.abc import Mapping

from loramux.app.engine.scheduler.batch import RunningBatch
from loramux.app.engine.scheduler.interface import DraftTokens, PromptRows, SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE


def schedule_drafts(output: SchedulerOutput, depths: Mapping[int, int], room: int, batch: RunningBatch) -> None:
    """Lengthen the decoding spans by up to `room` rows in all. The hidden rows that follow each one move on."""
    decoding, own, added = len(output.sampled) - len(output.prefilled), [], list[int]()
    for place, sequence in enumerate(output.sampled[:decoding]):
        own.append(row := place + len(added))
        if rows := _provide(sequence, min(depths.get(sequence.id, 0), room - len(added)), batch):
            output.spans[place] = sequence.span(None, output.spans[place].start, 1 + rows, 1 + rows, sequence.slack)
            output.drafts[place] = DraftTokens([], len(output.sampled) + len(added), rows)
            added += range(row + 1, row + 1 + rows)
            sequence.slack += rows
    output.sample_rows = own + [row + len(added) for row in output.sample_rows[decoding:]] + added
    output.scored, output.pooled = _moved(output.scored, len(added)), _moved(output.pooled, len(added))
    output.hidden_rows += len(added)


def _provide(sequence: Sequence, rows: int, batch: RunningBatch) -> int:
    """How many of those rows it can have. Were all right, the next step's own row must have a page too."""
    rows = min(rows, sequence.limit - sequence.length - sequence.slack)
    while rows > 0 and (fit := len(sequence.pages) * PAGE_SIZE - sequence.computed - sequence.slack - 1) < rows:
        if not batch.grow_for_drafts(sequence):
            rows = fit
    return max(rows, 0)


def _moved(parts: list[PromptRows], by: int) -> list[PromptRows]:
    return [part._replace(rows=range(part.rows.start + by, part.rows.stop + by)) for part in parts]

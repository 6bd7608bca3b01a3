"""Search for models that write token by token."""

from asr_train.models.contract import Generation


def greedy(generation: Generation) -> list[list[int]]:
    logits, end = generation.logits, generation.end
    written: list[list[int]] = [[] for _ in generation.limits]
    open_rows = set(range(len(written)))
    while True:
        tokens = logits.argmax(-1)
        for row, token in enumerate(tokens.tolist()):
            if row in open_rows and token != end:
                written[row].append(token)
            if token == end or len(written[row]) >= generation.limits[row]:
                open_rows.discard(row)
        if not open_rows:
            return written
        logits = generation.advance(tokens)

"""Where the errors are: the most frequent confusions, and the worst utterances."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from asr_train.scoring.error_rates import Pair, align, count_errors


def confusions(pairs: Sequence[Pair], most: int) -> list[tuple[str | None, str | None, int]]:
    counts = Counter(both for pair in pairs for both in align(pair) if both[0] != both[1])
    return [(said, heard, count) for (said, heard), count in counts.most_common(most)]


def worst(pairs: Sequence[Pair], most: int) -> list[int]:
    """Indices of the pairs with the most errors. In a tie, the shorter reference comes first."""
    counts = count_errors(pairs, "mer")
    errors = counts[:, :3].sum(1)
    return [place for place in np.lexsort((counts[:, 3], -errors))[:most].tolist() if errors[place]]

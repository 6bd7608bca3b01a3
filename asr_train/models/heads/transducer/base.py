"""What our transducer shares with pretrained ones."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.heads.base import Groups, flattened
from asr_train.models.heads.frame_synchronous import FrameSynchronous
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.search.word_times import emitted_words
from asr_train.text.tokenizers import Tokenizer


class Transducer(FrameSynchronous):
    @abstractmethod
    def sums(self, encoded: Encoded, batch: Batch, transcripts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """[rows] of negative log-likelihoods for each term. The joiner's own is named `transducer`."""

    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        """A pruned transducer counts only the paths within its band."""
        owners, transcripts = flattened(candidates)
        repeated = Encoded(batch.repeated(encoded.states, owners), encoded.lengths[owners])
        totals = iter((-self.sums(repeated, batch, transcripts)["transducer"]).tolist())
        return [list(islice(totals, len(group))) for group in candidates]

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        clips = zip(best, self.clocks(encoded, batch), strict=True)
        return [emitted_words(hypothesis.emissions, tokenizer, clock) for hypothesis, clock in clips]

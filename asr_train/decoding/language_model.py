"""CTC beam search with an n-gram model over words, by Flashlight's lexicon decoder and KenLM."""

import logging
import math
from pathlib import Path

from torch import Tensor

from asr_train.core.errors import UserError, import_extra, some
from asr_train.data.manifests.text_files import lines
from asr_train.decoding.config import DecodingConfig
from asr_train.decoding.hypothesis import Hypothesis
from asr_train.text.normalise import join
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LN_10 = math.log(10)  # ARPA's scores are to base 10
_BEAM_THRESHOLD = 50.0


class LexiconSearch:
    """Only the language model's words can be written."""

    def __init__(self, config: DecodingConfig, tokenizer: Tokenizer, blank: int) -> None:
        flashlight = import_extra("flashlight.lib.text.decoder", "lm")
        self.tokenizer, self.words = tokenizer, ["<unk>", *_spellable_words(Path(str(config.lm)), tokenizer)]
        dictionary = import_extra("flashlight.lib.text.dictionary", "lm").Dictionary(self.words)
        try:
            self.lm = import_extra("flashlight.lib.text.decoder.kenlm", "lm").KenLM(config.lm, dictionary)
        except RuntimeError as error:
            raise UserError(f"Cannot read {config.lm} as an ARPA file: {str(error).splitlines()[-1]}") from error
        space = [tokenizer.pieces().index(" ")] if tokenizer.encode("") != tokenizer.encode(" ") else []
        silence, start = (space or [blank])[0], self.lm.start(False)
        self.trie = flashlight.Trie(max(len(tokenizer), blank + 1), silence)
        for number, word in enumerate(self.words[1:], 1):
            tokens, score = tokenizer.encode(word), self.lm.score(start, number)[1]
            self.trie.insert(tokens, number, score)  # the last word of a clip has no space after it
            if space:
                self.trie.insert(tokens + space, number, score)
        self.trie.smear(flashlight.SmearingMode.MAX)
        options = flashlight.LexiconDecoderOptions(
            beam_size=config.beam,
            beam_size_token=min(len(tokenizer) + 1, 100),
            beam_threshold=_BEAM_THRESHOLD,
            lm_weight=config.lm_weight * _LN_10,
            word_score=config.word_bonus,
            unk_score=-math.inf,
            sil_score=0.0,
            log_add=False,
            criterion_type=flashlight.CriterionType.CTC,
        )
        self.decoder = flashlight.LexiconDecoder(options, self.trie, self.lm, silence, blank, 0, [], False)

    def __call__(self, scores: Tensor) -> list[Hypothesis]:
        """[frames, classes] on the host -> hypotheses, best first."""
        scores = scores.contiguous()
        found: dict[str, float] = {}
        for result in sorted(self.decoder.decode(scores.data_ptr(), *scores.shape), key=lambda each: -each.score):
            found.setdefault(join([self.words[number] for number in result.words if number >= 0]), result.score)
        return [Hypothesis(self.tokenizer.encode(text), score) for text, score in (found or {"": -math.inf}).items()]


def _spellable_words(path: Path, tokenizer: Tokenizer) -> list[str]:
    words, in_unigrams = [], False
    for _, line in lines(path):
        if line.startswith("\\") and in_unigrams:
            break
        if in_unigrams:
            words += [word for word in line.split()[1:2] if word not in ("<s>", "</s>", "<unk>", "<UNK>")]
        in_unigrams |= line == "\\1-grams:"
    if not words:
        raise UserError(f"{path} is not a language model in ARPA's text format. `asr-train ngram` makes one.")
    foreign = [word for word in words if tokenizer.unknown(word) or not tokenizer.encode(word)]
    if len(foreign) == len(words):
        raise UserError(f"The model can spell no word of {path}, such as {some(foreign)}. Check their letter case.")
    if foreign:
        logger.warning(
            "The model cannot spell %d words of %s, and never writes them: %s", len(foreign), path, some(foreign)
        )
    return sorted(set(words).difference(foreign))

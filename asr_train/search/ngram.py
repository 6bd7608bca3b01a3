"""A scorer for an n-gram model over words. Only its words and the hotwords can be written.

KenLM scores the words, through flashlight's bindings. Flashlight's own decoder is not used: it lets a word's last token
last one frame only, and fills a second with another word.
"""

import logging
import math
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from asr_train.core.errors import UserError, import_extra, some
from asr_train.core.terminal import hidden_library_output
from asr_train.data.formats.text_files import lines
from asr_train.search.hotwords import Hotwords
from asr_train.search.scorer import UNSCORED, Scored, Scorer, ScorerSettings, Spelling
from asr_train.search.token_lm import TokenModel, TokenScorer, is_of_tokens
from asr_train.text import arpa
from asr_train.text.scripts import join, takes_no_space, words_of
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# For a model of tokens: the factor with which one `lm_weight` suits every head, and the bonus for each token.
_BY_HEAD = {"decoder": (0.25, 1.0), "transducer": (0.5, 1.5), "ctc": (0.5, 1.5)}


def ngram_scorer(settings: ScorerSettings, tokenizer: Tokenizer, head: str) -> Scorer | None:
    """The scorer for `decoding.lm`."""
    if not settings.lm:
        return None
    if is_of_tokens(settings.lm):
        scale, bonus = _BY_HEAD[head]
        return TokenScorer(_read_token_model(Path(settings.lm), tokenizer), scale * settings.lm_weight, bonus)
    # A transducer's predictor expects a space between two words, and their times need it.
    return NgramScorer(settings, tokenizer, needs_spaces=head == "transducer")


def _read_token_model(path: Path, tokenizer: Tokenizer) -> TokenModel:
    try:
        model = TokenModel.read(path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a language model: {error}. `asr-train adapt` makes one.") from error
    if model.vocabulary != str(tokenizer.fingerprint):
        raise UserError(f"{path} is of another model's tokens. Run `asr-train adapt` for this one.")
    return model


@dataclass(eq=False, slots=True)
class _Node:
    """A node in the tree of the words' spellings."""

    depth: int = 0  # in tokens
    children: dict[int, "_Node"] = field(default_factory=dict)
    words: list[int] = field(default_factory=list)  # that end here
    look_ahead: float = -math.inf  # the best weighted unigram score of any word below this node


@dataclass(eq=False, slots=True)
class _Sentence:
    """The whole words so far. A search makes each sequence once, so two are equal only if they are one object."""

    words: tuple[int, ...]
    lm_state: Any
    hotwords: Scored
    score: float  # from the language model and the hotwords
    longer: dict[int, "_Sentence"] = field(default_factory=dict)  # by the next word


class NgramScorer(Scorer):
    """Its state is the sentence, the node of the word in progress, and the last token if spaces are needed."""

    has_lexicon = True

    def __init__(self, settings: ScorerSettings, tokenizer: Tokenizer, needs_spaces: bool = False) -> None:
        path = Path(str(settings.lm))
        self.tokenizer = tokenizer
        self.needs_spaces = needs_spaces
        self.weight = settings.lm_weight * arpa.LN_10
        self.word_bonus = settings.word_bonus
        self.pieces = tokenizer.pieces()
        self.tokens_by_piece = {piece: token for token, piece in enumerate(self.pieces)}

        self.words = ["<unk>", *_spellable_words(path, tokenizer)]
        self.space = None  # its token, unless each word's first token stands for the space too
        if not tokenizer.begins_word[tokenizer.encode(self.words[1])[0]]:
            self.space = self.tokens_by_piece.get(" ")
        self.known_words = len(self.words)  # those after them are hotwords that the language model lacks
        self.hotwords = None
        worths: dict[str, float] = {}
        if settings.hotwords and settings.hotword_weight:
            self.hotwords = Hotwords(settings.hotwords, settings.hotword_weight, tokenizer)
            for phrase in self.hotwords.spellings:
                worths |= {word: self.hotwords.worth(word) for word in words_of(phrase)}
        self.words += sorted(set(worths).difference(self.words))

        self.lm = _open_kenlm(path, self.words)
        no_context = self.lm.start(True)
        unigrams = {word: self.lm.score(no_context, word)[1] for word in range(1, self.known_words)}
        self.rarest = min(unigrams.values())  # which is what a hotword scores if the language model lacks it
        self.root = _Node(look_ahead=0.0)
        for word, text in enumerate(self.words[1:], 1):
            self._add_to_the_tree(word, self.weight * unigrams.get(word, self.rarest) + worths.get(text, 0.0))

    def start(self) -> Scored:
        hotwords = self.hotwords.start() if self.hotwords else UNSCORED
        empty = _Sentence((), self.lm.start(False), hotwords, 0.0)
        return Scored((empty, self.root, None), 0.0, 0.0)

    def extend(self, scored: Scored, token: int) -> Sequence[Scored]:
        sentence, node, last = scored.state
        next_last = token if self.needs_spaces else None
        if token == self.space and node is self.root:
            return (Scored((sentence, node, next_last), scored.earned, scored.bonus),)
        child = node.children.get(token)
        if child is None:
            return ()
        if last is not None and node is self.root and self._lacks_a_space(last, token):
            return ()
        readings = []
        if child.children:
            # The look-ahead counts as earned: every path has one, so the beam need not keep room for those without.
            score = sentence.score + child.look_ahead
            readings.append(Scored((sentence, child, next_last), score, score))
        for word in child.words:
            longer = sentence.longer.get(word) or self._with_word(sentence, word)
            readings.append(Scored((longer, self.root, next_last), longer.score, longer.score))
        return readings

    def finish(self, scored: Scored) -> float:
        sentence = scored.state[0]
        advance = sentence.hotwords.bonus - sentence.hotwords.earned
        return float(scored.bonus + self.weight * self.lm.finish(sentence.lm_state)[1] - advance)

    def spelling(self, scored: Scored) -> Spelling:
        sentence, node, _ = scored.state
        text = join([self.words[word] for word in sentence.words])
        return Spelling(self.tokenizer.encode(text), node.depth)

    def _add_to_the_tree(self, word: int, score: float) -> None:
        for spelling in self._spellings(self.words[word]):
            node = self.root
            for token in spelling:
                node = node.children.setdefault(token, _Node(node.depth + 1))
                node.look_ahead = max(node.look_ahead, score)
            node.words.append(word)

    def _spellings(self, word: str) -> list[list[int]]:
        """The tokens of a word at the start of a transcript, and within one if they differ."""
        first = self.tokenizer.encode(word)
        within = first
        if takes_no_space(word[0]) and word in self.tokens_by_piece:
            within = [self.tokens_by_piece[word]]
        elif self.space is not None:
            within = self.tokenizer.encode(f" {word}")
        if within == first or within[0] == self.space:
            return [first]
        return [first, within]

    def _lacks_a_space(self, last: int, token: int) -> bool:
        """Whether a word that begins with this token would run into the word before."""
        if self.space in (None, last) or self.tokenizer.begins_word[token]:
            return False
        return not (takes_no_space(self.pieces[last][-1:]) or takes_no_space(self.pieces[token][:1]))

    def _with_word(self, sentence: _Sentence, word: int) -> _Sentence:
        """Scores one more word, and stores the longer sentence in this one."""
        lm_state, lm_score = self.lm.score(sentence.lm_state, word)
        if word >= self.known_words:
            lm_score = self.rarest
        hotwords = sentence.hotwords
        if self.hotwords:
            hotwords = self.hotwords.after_word(hotwords, self.words[word])
        gain = self.weight * lm_score + self.word_bonus + hotwords.bonus - sentence.hotwords.bonus
        sentence.longer[word] = _Sentence((*sentence.words, word), lm_state, hotwords, sentence.score + gain)
        return sentence.longer[word]


def _open_kenlm(path: Path, words: list[str]) -> Any:
    """Loads an ARPA file. One that KenLM refuses is tidied first; not all are, since a large one is slow to copy."""
    dictionary = import_extra("flashlight.lib.text.dictionary", "lm").Dictionary(words)
    kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "lm").KenLM
    with suppress(RuntimeError), hidden_library_output():
        return kenlm(str(path), dictionary)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as tidy:
        tidy.writelines(arpa.tidy_lines(line for _, line in lines(path)))
        tidy.flush()
        try:
            with hidden_library_output():
                return kenlm(tidy.name, dictionary)
        except RuntimeError as error:
            raise UserError(f"Cannot read {path} as an ARPA file: {str(error).splitlines()[-1]}") from error


def _spellable_words(path: Path, tokenizer: Tokenizer) -> list[str]:
    """The words of an ARPA file that the tokenizer can write, sorted."""
    words = arpa.vocabulary(line for _, line in lines(path))
    if not words:
        raise UserError(f"{path} is not a language model in ARPA's text format. `asr-train ngram` makes one.")
    foreign = [word for word in words if not tokenizer.spells(word)]
    if len(foreign) == len(words):
        raise UserError(f"The model can spell no word of {path}, such as {some(foreign)}. Check their letter case.")
    if foreign:
        logger.warning(
            "The model cannot spell %d words of %s, and never writes them: %s", len(foreign), path, some(foreign)
        )
    return sorted(set(words).difference(foreign))

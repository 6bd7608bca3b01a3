"""Which tokens a language rules out, for a model that cannot be told the language."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from asr_train.core.errors import UserError, suggest
from asr_train.text.languages import LATIN, language_code, language_names, scripts_of_language, scripts_of_text
from asr_train.text.tokenizers import Tokenizer

ANY_LANGUAGE = "und"  # under which the scripts of transcripts without a language are stored


def require_real_language(language: str) -> None:
    if not language_code(language):
        advice = suggest(language.lower(), language_names())
        raise UserError(f"This model does not know the language '{language}'. Give a code, such as en or zh. {advice}")


class ScriptRule:
    """A language may use its own scripts, those that the model was trained to write it in, and Latin for loan words."""

    def __init__(self, tokenizer: Tokenizer, trained: Mapping[str, Sequence[str]]) -> None:
        """`trained` has the scripts of the training transcripts, by language."""
        self._tokenizer = tokenizer
        self._trained = trained
        self._foreign: dict[tuple[str, bool], tuple[int, ...]] = {}

    def require(self, language: str) -> None:
        """Refuses a language that does not exist, or that the model has no letters for."""
        require_real_language(language)
        if not self._own_scripts(language):
            raise UserError(
                f"This model does not know the language '{language}': its vocabulary has none of its letters. "
                "Choose another model, or name no language."
            )

    def foreign_tokens(self, language: str, loan_words: bool = True) -> tuple[int, ...]:
        """The tokens that are not written in this language. There are none if the model cannot write it at all."""
        if (language, loan_words) not in self._foreign:
            self._foreign[language, loan_words] = self._find_foreign(language, loan_words)
        return self._foreign[language, loan_words]

    def is_mostly_borrowed(self, language: str, tokens: Sequence[int]) -> bool:
        """Whether a transcript has too much in Latin letters for those to be loan words in this language."""
        own = self._own_scripts(language)
        if not own or LATIN in own:
            return False
        written = [self._scripts[token] for token in tokens if token < len(self._scripts) and self._scripts[token]]
        return 2 * sum(LATIN in scripts for scripts in written) > len(written)

    def _find_foreign(self, language: str, loan_words: bool) -> tuple[int, ...]:
        allowed = self._own_scripts(language)
        if not allowed:
            return ()
        allowed.update(self._trained.get(ANY_LANGUAGE, ()))
        if loan_words:
            allowed.add(LATIN)
        foreign = [token for token, scripts in enumerate(self._scripts) if not scripts <= allowed]
        if not foreign:
            return ()
        # A model that may not write what it hears is apt to write "unknown" instead.
        unknown = [token for token, piece in enumerate(self._tokenizer.pieces()) if piece == "<unk>"]
        return (*foreign, *unknown)

    def _own_scripts(self, language: str) -> set[str]:
        """The language's scripts that the vocabulary has."""
        trained = self._trained.get(language_code(language) or language, ())
        return self._vocabulary_scripts & {*scripts_of_language(language), *trained}

    @cached_property
    def _scripts(self) -> list[set[str]]:
        """The scripts of each token's letters."""
        tokenizer = self._tokenizer
        pieces = [piece if tokenizer.is_text(token) else "" for token, piece in enumerate(tokenizer.pieces())]
        return list(map(scripts_of_text, pieces))

    @cached_property
    def _vocabulary_scripts(self) -> set[str]:
        return set().union(*self._scripts)

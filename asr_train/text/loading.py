"""Opens a saved tokenizer of any kind."""

from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.storage.files import read_json
from asr_train.text import tokenizers
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer


def load_tokenizer(path: Path) -> tokenizers.Tokenizer:
    """Loads a tokenizer from a model folder, a JSON list of characters, or a SentencePiece model."""
    if (path / tokenizers.PRETRAINED_FOLDER).is_dir():
        return PretrainedTokenizer(str(path / tokenizers.PRETRAINED_FOLDER), leading_space=True)
    if (path / tokenizers.RECOGNISER_FOLDER).is_dir():
        return PretrainedTokenizer(str(path / tokenizers.RECOGNISER_FOLDER), leading_space=False)
    if path.is_dir():
        names = (tokenizers.CHARACTERS_FILE, tokenizers.SENTENCEPIECE_FILE)
        files = [path / name for name in names if (path / name).exists()]
        if not files:
            raise UserError(f"{path} has no tokenizer: no {', '.join(names)} or tokenizer/. Restore it.")
        path = files[0]
    if path.suffix == ".json":
        characters = read_json(path)
        # Empty entries are allowed, because a pretrained head may have output classes that are not characters.
        if not isinstance(characters, list) or not all(isinstance(each, str) and len(each) < 2 for each in characters):
            raise UserError(f"{path} must hold a JSON list of single characters.")
        return tokenizers.CharacterTokenizer(characters)
    try:
        return tokenizers.SentencePieceTokenizer(path.read_bytes())
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot read {path} as a SentencePiece model: {error}") from error

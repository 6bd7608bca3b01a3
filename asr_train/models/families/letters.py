"""The character vocabularies of wav2vec2 and its relatives, between transformers' form and ours."""

import json
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models import hf, hub
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer


def has_ctc_head(part: hub.Part) -> bool:
    return any(name.endswith("ForCTC") for name in part.config.architectures or ())


def require_ctc_head(part: hub.Part) -> None:
    if not has_ctc_head(part):
        raise UserError(f"{part.source} has no CTC head to keep. Set model.new_head=true to train one.")


def from_stock(theirs: Any, classes: int, source: str) -> CharacterTokenizer:
    """Our form of a tokenizer of transformers. Special tokens keep their places, without text."""
    pieces = theirs.convert_ids_to_tokens(list(range(classes)))
    special = set(theirs.all_special_tokens) - {theirs.word_delimiter_token}
    special |= {f"<unused{token}>" for token in range(classes)}  # as `as_stock` names them
    if any(len(piece) > 1 for piece in set(pieces) - special):
        raise UserError(f"The head of {source} is not over characters. Set model.new_head=true.")
    spelling = dict.fromkeys(special, "") | {theirs.word_delimiter_token: " "}
    characters = [spelling.get(piece, piece) for piece in pieces]
    if theirs.do_lower_case:  # its vocabulary is in capitals, but it writes none
        characters = [character.lower()[:1] for character in characters]
    return CharacterTokenizer(characters)


def obstacle(tokenizer: Tokenizer) -> str | None:
    """The reason why `as_stock` cannot express this tokenizer, if there is one."""
    if "|" in tokenizer.pieces():
        return "the vocabulary holds '|', which transformers takes for a space"
    if not tokenizer.joins_pieces:
        return "transformers would join the tokenizer's pieces, some of which stand for bytes"
    return None


def as_stock(tokenizer: Tokenizer, blank: int, folder: Path) -> Any:
    """The form that transformers has for a tokenizer. Its class needs a vocab.json, which goes into the folder."""
    names = dict(enumerate(tokenizer.pieces())) | {blank: "<pad>"}
    vocabulary = {}
    for token, name in names.items():
        if name == " ":
            vocabulary["|"] = token
        else:
            vocabulary[name or f"<unused{token}>"] = token
    file = folder / "vocab.json"
    file.write_text(json.dumps(vocabulary))
    return hf.transformers().Wav2Vec2CTCTokenizer(
        str(file), clean_up_tokenization_spaces=False, bos_token=None, eos_token=None, unk_token="<pad>"
    )

"""Each target decodes to its transcript: with our tokenizers, with real ones, and with those of their exports."""

import io
import json
from functools import cache

import pytest
import sentencepiece
import tokenizers
import transformers

from asr_train.models.families import letters
from asr_train.text.loading import load_tokenizer
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer, as_stock
from asr_train.text.tokenizers import SentencePieceTokenizer, TokenizerConfig, train_tokenizer
from tests.support.scripts import SCRIPTS, transcripts

WHISPER = "openai/whisper-tiny"
TDT = "nvidia/parakeet-tdt-0.6b-v3"
CTC = "nvidia/parakeet-ctc-0.6b"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
TEXTS = [text for script in SCRIPTS for seed in range(3) for text in transcripts(script, seed)]


@cache
def real(name):
    if name == WAV2VEC2:
        return letters.from_stock(transformers.AutoTokenizer.from_pretrained(name), 32, name)
    if name == WHISPER:
        return PretrainedTokenizer(name, leading_space=True).with_natural_starts()
    return PretrainedTokenizer(name, leading_space=False)


def grown(tokenizer, texts=TEXTS):
    return tokenizer.extended(sorted(tokenizer.unknown(" ".join(texts))))


def assert_round_trip(tokenizer, stock, folder, texts=TEXTS, **options):
    """The stock tokenizer is saved and loaded again, as an export's is."""
    stock.save_pretrained(folder / "stock")
    stock = transformers.AutoTokenizer.from_pretrained(folder / "stock")
    tokenizer.save(folder)
    loaded = load_tokenizer(folder)
    for text in texts:
        tokens = tokenizer.encode(text)
        assert tokenizer.decode(tokens) == text
        assert stock.decode(tokens, **options).strip() == text
        assert loaded.decode(loaded.encode(text)) == text
        assert set(tokens).isdisjoint(set(stock.all_special_ids) - {getattr(stock, "word_delimiter_token_id", None)})


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", [TDT, CTC])
def test_parakeet_spells_every_script_once_it_has_grown(tmp_path, name):
    tokenizer = grown(real(name))
    assert tokenizer.pieces()[: len(real(name))] == real(name).pieces()
    assert_round_trip(tokenizer, tokenizer.inner, tmp_path, group_tokens=False, skip_special_tokens=True)


@pytest.mark.usefixtures("real_data")
def test_whisper_spells_every_script_with_tokens_of_text(tmp_path):
    tokenizer = real(WHISPER)
    assert_round_trip(tokenizer, tokenizer.inner, tmp_path, skip_special_tokens=True)
    for text in [*TEXTS, "at <|1.00|> noon"]:
        assert max(tokenizer.encode_following(text)) < tokenizer.inner.eos_token_id
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode_following(text)) == text


@pytest.mark.usefixtures("real_data")
def test_wav2vec2_spells_every_script_once_it_has_grown(tmp_path):
    tokenizer = grown(real(WAV2VEC2))
    assert all(map(tokenizer.spells, TEXTS))
    assert "'|'" in letters.obstacle(tokenizer)  # the stock class has no way to write it
    texts = [text for text in TEXTS if "|" not in text]
    tokenizer = grown(real(WAV2VEC2), texts)
    assert_round_trip(tokenizer, letters.as_stock(tokenizer, 0, tmp_path), tmp_path, texts, group_tokens=False)


@pytest.mark.parametrize("config", [TokenizerConfig(), TokenizerConfig("bpe", 600), TokenizerConfig("unigram", 600)])
@pytest.mark.parametrize("learnt_from", [len(TEXTS), 90])
def test_our_tokenizers_spell_every_script(tmp_path, config, learnt_from):
    tokenizer = grown(train_tokenizer(config, TEXTS[:learnt_from], learnt_from))
    assert_round_trip(tokenizer, as_stock(tokenizer, "<the blank>"), tmp_path, group_tokens=False)


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", [TDT, CTC, WAV2VEC2])
def test_what_is_not_spelt_is_named(name):
    tokenizer = real(name)
    for text in TEXTS:
        unknown = tokenizer.unknown(text)
        known = " ".join("".join(each for each in text if each not in unknown).split())
        assert tokenizer.decode(tokenizer.encode(text)) == known


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", [WHISPER, TDT, CTC])
def test_ordinary_text_gets_the_stock_tokens(name):
    text = "the gate doesn't open before a quarter past nine"
    stock = transformers.AutoTokenizer.from_pretrained(name)
    assert real(name).plain(text) == stock.encode(text, add_special_tokens=False)


@pytest.mark.usefixtures("real_data")
def test_parakeets_digits_are_spelt_as_sentencepiece_spells_them():
    """Its makers trained it with SentencePiece, in which the digits are user-defined symbols."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    tokenizer = real(TDT)
    proto = ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    for token, name in enumerate(tokenizer.inner.convert_ids_to_tokens(range(8192))):
        piece = proto.pieces.add(piece=name, score=-token)
        if name.isdigit():
            piece.type = piece.USER_DEFINED
    proto.pieces[0].type = proto.pieces[0].UNKNOWN
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    for text in ("Gate 4 opens at 9:15.", "4", "1100 B52s, 3.5% of 2nd", "В 1961 году"):
        assert tokenizer.encode(text) == theirs.encode(text)


def test_a_sentencepiece_models_own_normaliser_changes_no_transcript():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["fine m2..."]), model_writer=model, model_type="bpe", vocab_size=14, minloglevel=2
    )
    tokenizer = SentencePieceTokenizer(model.getvalue())
    assert tokenizer.unknown("ﬁne m²… ▁\0") == set("ﬁ²…▁\0")
    assert tokenizer.extended("ﬁ²…▁\0").unknown("ﬁne m²… ▁\0") == set("▁\0")


def test_a_sentencepiece_model_is_saved_without_its_paths_and_sentences(tmp_path):
    (tmp_path / "private.txt").write_text("a secret sentence")
    options = {"model_type": "char", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=tmp_path / "private.txt", model_prefix=tmp_path / "own", **options)
    with (tmp_path / "own.model").open("ab") as file:
        file.write(b"\x22\x0a\x0a\x08\x0a\x06secret")  # field 4, self_test_data, with one sample
    named = load_tokenizer(tmp_path / "own.model")
    named.save(tmp_path)
    saved = (tmp_path / "sentencepiece.model").read_bytes()
    assert str(tmp_path).encode() not in saved
    assert b"secret" not in saved
    assert load_tokenizer(tmp_path).fingerprint == named.fingerprint


def unigram(folder, marks_starts_in):
    """A tokenizer that lower-cases, has a special token among its pieces, and an added word after a special token."""
    pieces = ["<unk>", "</s>", *"▁ab<>/s", "▁a"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    steps = [tokenizers.normalizers.Lowercase()]
    if marks_starts_in == "normalizer":
        steps += [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    backend.decoder = tokenizers.decoders.Metaspace()
    stock = transformers.TokenizersBackend(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", clean_up_tokenization_spaces=True
    )
    stock.add_tokens(["<mask>"], special_tokens=True)
    stock.add_tokens(["[laughs]"])
    stock.save_pretrained(folder)
    return PretrainedTokenizer(str(folder), leading_space=False)


@pytest.mark.parametrize("marks_starts_in", ["normalizer", "pre_tokenizer"])
def test_an_added_word_keeps_its_token_and_its_spaces(tmp_path, marks_starts_in):
    tokenizer = unigram(tmp_path, marks_starts_in)
    names = tokenizer.inner.convert_ids_to_tokens(tokenizer.encode("a [laughs]b </s>"))
    assert "".join(names) == "▁a▁[laughs]b▁</s>"
    assert names[-7].endswith("[laughs]")
    assert tokenizer.unknown("A a ?") == {"A", "?"}
    larger = tokenizer.extended("A?")
    larger.save(tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "recogniser_tokenizer")
    assert stock.decode(larger.encode("A [laughs] a ?")) == "A [laughs] a ?"


def test_letters_that_are_written_in_lower_case_spell_lower_case(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    stock = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), do_lower_case=True)
    tokenizer = letters.from_stock(stock, 4, "a model")
    assert stock.decode(tokenizer.encode("ab a")) == "ab a"


def test_the_pieces_of_bytes_are_text(hub):
    tokenizer = PretrainedTokenizer(str(hub / "whisper"), leading_space=True)
    pieces = tokenizer.pieces()
    spelt = "".join(pieces[token] for token in tokenizer.encode("é b"))
    assert spelt.encode(errors="surrogateescape").decode() == " é b"

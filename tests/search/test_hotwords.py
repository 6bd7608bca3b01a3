"""Hotwords in each search, their file and their scores."""

import json
import random
import re

import pytest
import soundfile
import torch
import transformers

from asr_train import api
from asr_train.core.errors import UserError
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.inference.config import DecodingConfig
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.search.hotwords import Hotwords
from asr_train.text.normalise import NAMED
from asr_train.text.tokenizers import CharacterTokenizer
from tests.search.test_search import with_ngram
from tests.support.corpora import read_rows
from tests.support.harness import command

LETTERS = CharacterTokenizer("ab ")


def earned(phrases, text):
    """By a regular expression: 0.7 for each letter of each whole phrase."""
    found = (
        len(re.findall(rf"(?=\b{each}\b)", " ".join(text.split()))) * len(each.replace(" ", "")) for each in phrases
    )
    return 0.7 * sum(found)


def bonus(hotwords, tokens):
    scored = hotwords.start()
    for token in tokens:
        (scored,) = hotwords.extend(scored, token)
    return hotwords.finish(scored)


@pytest.mark.parametrize("seed", range(20))
def test_a_text_earns_the_letters_of_its_whole_phrases(seed):
    draw = random.Random(seed)

    def words(most):
        return " ".join("".join(draw.choices("ab", k=draw.randint(1, 2))) for _ in range(draw.randint(1, most)))

    phrases = {words(3) for _ in range(4)}
    hotwords = Hotwords([each.upper() for each in phrases], 0.7, LETTERS)
    for text in (words(12) for _ in range(10)):
        assert bonus(hotwords, LETTERS.encode(text)) == pytest.approx(earned(phrases, text))


def test_chinese_phrases_need_no_spaces_and_punctuation_ends_a_word():
    tokenizer = CharacterTokenizer("北京在ab, ")
    hotwords = Hotwords(["北京", "ab", "xy"], 1.0, tokenizer)
    assert [bonus(hotwords, tokenizer.encode(text)) for text in ("在北京在", "北在京", "ab,", "aab")] == [6, 0, 2, 0]
    with pytest.raises(UserError, match="can spell none"):
        Hotwords(["xy"], 1.0, tokenizer)


def test_a_token_that_is_a_whole_word_earns_only_three_letters():
    tokenizer = CharacterTokenizer([" ", "a", " abcdef"])
    tokenizer.encode, tokenizer.unknown = lambda text: [2], lambda text: set()
    assert bonus(Hotwords(["abcdef"], 0.5, tokenizer), [2]) == 1.5


def unsure(text, alternative):
    """CTC scores for `text`, with `alternative` a little less likely in each frame."""
    scores = torch.full((2 * len(text), 4), -12.0)
    scores[1::2, 3] = 0
    for frame, (other, own) in enumerate(zip(LETTERS.encode(alternative), LETTERS.encode(text), strict=True)):
        scores[2 * frame, other], scores[2 * frame, own] = -1.5, 0
    return scores.log_softmax(1)


def test_a_hotword_that_a_language_model_lacks_can_be_written(tmp_path):
    (tmp_path / "text").write_text("aa bb\nbb aa\naa bb bb\n")
    command("ngram", tmp_path / "text", tmp_path / "lm.arpa", "--no-ids").succeeded()

    def best(scores, **settings):
        config = DecodingConfig("ctc_beam", 30, lm=str(tmp_path / "lm.arpa"), **settings)
        return LETTERS.decode(with_ngram(scores, LETTERS, config)[0].tokens)

    assert best(unsure("aa bb", "aa ba")) == best(unsure("aa bb", "aa bb"), hotwords=["BA"]) == "aa bb"
    assert best(unsure("aa bb", "aa ba"), hotwords=["BA"], hotword_weight=2) == "aa ba"


@pytest.mark.parametrize("options", ["", "--method ctc_beam", "--chunk-ms 160", "--chunk-ms 160 --method ctc_beam"])
def test_a_heavy_hotword_takes_the_place_of_a_similar_word(tmp_path, streaming, valid_set, options):
    row = next(row for row in read_rows(valid_set) if len(row["text"].split()[0]) == 3)
    wanted = row["text"][:2] + {"a": "b"}.get(row["text"][2], "a")
    hotwords = tmp_path / "hotwords.txt"
    hotwords.write_text(wanted.upper())
    arguments = (
        "transcribe",
        streaming.folder,
        valid_set.parent / row["audio"],
        *options.split(),
        "--hotwords",
        hotwords,
    )
    heard = [command(*arguments, "--hotword-weight", weight).succeeded().out.split()[1:] for weight in (0, 6)]
    assert [wanted in words for words in heard] == [False, True]


def test_whisper_is_prompted_as_by_stock_transformers(hub, valid_set):
    folder, clip = hub / "whisper_timed", valid_set.parent / read_rows(valid_set)[0]["audio"]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    features = processor(soundfile.read(clip)[0], sampling_rate=16000, return_tensors="pt").input_features
    prefix = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    given = torch.tensor([[*processor.get_prompt_ids("ab, c d"), *prefix]])
    model = api.load(folder, hotwords=["ab", "c d"])
    seen = []

    def keep_logits(module, _inputs, output):
        if getattr(module, "out_features", None) == stock.config.vocab_size:
            seen.append(output.clone())

    with torch.nn.modules.module.register_module_forward_hook(keep_logits):
        model.transcribe(clip, language="en")
    torch.testing.assert_close(seen[0], stock(features, decoder_input_ids=given).logits[:, -1], atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="prompt holds 31"):
        api.load(folder, hotwords=["abcd" * 9], method="greedy")


def test_recall_false_alarms_and_the_other_errors():
    pairs = [
        Pair("1", "Call Ann Lee, now.", "call ann lee no"),
        Pair("2", "ann and bo met bo", "ann and bo met go"),
        Pair("3", "go home", "go bo home too"),
        Pair("4", "我在北京", ""),
        Pair("5", "ann lee is missing", None),
    ]
    found = score_hotwords(pairs, ["ANN LEE", "Bo", "北京", "unheard"], NAMED["none"])
    assert [found[key] for key in ("occurrences", "misses", "recall", "false_alarms")] == [4, 2, 50, 1]
    assert found["other_error_rate"] == pytest.approx(100 * 4 / 9)


def test_evaluate_and_score_agree_and_hotwords_are_never_ignored(tmp_path, trained, hybrid, valid_set):
    hotwords = tmp_path / "hotwords.txt"
    hotwords.write_text(read_rows(valid_set)[0]["text"])
    options, heard = ("--hotwords", hotwords, "--json"), tmp_path / "heard"
    result = json.loads(command("evaluate", trained.folder, valid_set, *options, "--hypotheses", heard).succeeded().out)
    assert result["hotwords"] == json.loads(command("score", valid_set, heard, *options).out)["hotwords"]
    assert (result["decoding"]["method"], result["hotwords"]["occurrences"] > 0) == ("ctc_beam", True)
    assert "Hotwords: recall" in command("score", valid_set, heard, *options[:2]).out
    command("evaluate", hybrid.folder, valid_set, *options, "--method=greedy").refused("method ctc_beam")
    by_decoder = ("transcribe", hybrid.folder, valid_set, "--method=attention_beam")
    assert command(*by_decoder, *options[:2], "--hotword-weight=20").succeeded().out != command(*by_decoder).out
    command("evaluate", trained.folder, valid_set, "--method=ctc_beam", "--hotword-weight=2").refused("no hotwords")
    command("evaluate", trained.folder, valid_set, *options, "--hypotheses", hotwords).refused(hotwords)


def test_the_file_as_people_save_it(tmp_path):
    (file := tmp_path / "hotwords.txt").write_bytes("\ufeffAnn  Lee \r\n\r\n北京\r\nAnn Lee\r\nroom 101".encode())
    assert read_hotwords(str(file)) == ["Ann Lee", "北京", "room 101"]
    faults = {
        "a\nb :2.5": "line 2",
        "a\t3": "weight",
        "a:2.0": "weight",
        "ann,bo,cy": "one phrase on each line",
        "# names\nann": "line 1",
        " \n": "no hotwords",
        "a" * 101: "100 char",
        "a\n" * 10_001: "10,000",
    }
    for text, words in faults.items():
        file.write_text(text)
        with pytest.raises(UserError, match=words):
            read_hotwords(str(file))

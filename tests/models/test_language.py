"""The rule for a row's language, the choice among detected ones, and the scripts that a language allows."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.models.detection import bonus_from, likeliest, likeliest_sequence, preference_for
from asr_train.models.families.whisper.prefix import Prefixes
from asr_train.models.language import LanguageRule, LanguageState
from asr_train.models.script_rule import ScriptRule
from asr_train.search.banning import without_tokens
from asr_train.text.languages import language_code
from asr_train.text.tokenizers import CharacterTokenizer

CODES = {"de": "de", "German": "de", "fr": "fr"}
LETTERS = "a9é ж語あア한πم٣,"


def rule_with(default, state=None, **options):
    rule = LanguageRule(CODES.get, **options)
    rule.adopt(default, state or LanguageState())
    return rule


@pytest.mark.parametrize(
    ("row", "default", "is_prior", "chosen"),
    [
        ("German", "fr", True, "de"),
        ("deu", None, False, "de"),
        (None, "German", False, "de"),
        ("ug", "fr", True, "fr"),
        (None, "fr", True, "detected"),
        ("auto", "fr", False, "detected"),
        (None, None, False, "detected"),
    ],
)
def test_the_row_goes_before_the_model_and_that_before_detection(row, default, is_prior, chosen):
    rule = rule_with(default, LanguageState(language_is_prior=is_prior), detects=True)
    assert ("detected" if rule.must_detect(row) else rule.choose(row)) == chosen


def test_an_unknown_or_missing_language_is_refused_or_warned_of_once(caplog):
    with pytest.raises(UserError, match="does not know the language 'xx'"):
        rule_with("xx", detects=True)
    with pytest.raises(UserError, match="does not know the language 'ug'"):
        rule_with("fr").require("ug")
    rule_with("fr", LanguageState(stand_ins={"ug": "fr"})).require("Uyghur")
    rule = rule_with(None, assumed="en")
    with pytest.raises(UserError, match="the data's language 'xx'"):
        rule.check(["de", "xx"], training=False)
    with pytest.raises(UserError, match=r"Set model\.language"):
        rule.check(["de", None], training=True)
    with pytest.raises(UserError, match="cannot detect"):
        rule.require("auto")
    for _ in range(2):
        rule.check([None], training=False)
    assert caplog.text.count("en is assumed") == 1


def test_a_language_goes_by_any_of_its_names():
    assert set(map(language_code, ["zh", "zho", "cmn", "zh-CN", "zh_Hant", "Chinese", "<|zh|>"])) == {"zh"}
    assert set(map(language_code, ["klingon", "xx", "", "auto", "und", "no such thing"])) == {None}


@pytest.mark.parametrize(
    ("share", "is_prior", "is_taught"), [(0.2, False, True), (0.8, False, False), (0.2, True, False)]
)
def test_whispers_language_token_is_taught_only_as_far_as_detection_needs(share, is_prior, is_taught):
    tokens = {"lang_to_id": {"<|en|>": 0, "<|de|>": 1}, "task_to_id": {"transcribe": 2}}
    generation = SimpleNamespace(is_multilingual=True, decoder_start_token_id=3, no_timestamps_token_id=4, **tokens)
    prefixes = Prefixes(generation, None, {})
    prefixes.languages.adopt("en", LanguageState(language_is_prior=is_prior))
    logits = torch.tensor([[share, 1 - share, 1e-6]]).log().requires_grad_()
    plain = torch.nn.functional.cross_entropy(logits, torch.tensor([0]))
    loss = plain - prefixes.language_discounts(logits, [0], Batch.of([], [])).sum()
    loss.backward()
    assert loss == plain
    assert logits.grad[0, 1].item() == pytest.approx((1 - share) * is_taught, abs=1e-5)


def clip(**margins):
    return {"en": -9.0, "de": -9.0, "fr": -9.0} | margins


def test_a_corpus_settles_doubtful_clips_but_not_clear_ones():
    doubtful = clip(en=-0.1, de=-2.5)
    clear = clip(en=0.0, de=-6.0)
    for preferred in (None, "en"):
        bonus = bonus_from([clip(de=0.0)] * 30 + [doubtful, clear], preference_for(preferred))
        assert [likeliest(each, bonus) for each in (doubtful, clear)] == ["de", "en"]
    assert not any(bonus_from([clip(de=0.0), clip(fr=0.0), clear], {}).values())


@pytest.mark.parametrize("seed", range(20))
def test_the_sequence_of_languages_is_the_best_of_all(seed):
    draw = random.Random(seed)
    stretches = [{code: -draw.uniform(0, 5) for code in "abc"} for _ in range(draw.randint(1, 5))]
    weights = [draw.random() for _ in stretches]

    def total(path):
        evidence = sum(weight * scores[code] for weight, scores, code in zip(weights, stretches, path, strict=True))
        return evidence - 1.5 * sum(first != second for first, second in itertools.pairwise(path))

    best = max(itertools.product("abc", repeat=len(stretches)), key=total)
    assert likeliest_sequence(stretches, weights, {}) == list(best)


@pytest.mark.parametrize(
    ("language", "trained", "allowed"),
    [
        ("en", {}, ""),
        ("ru", {}, "ж"),
        ("sr", {}, "ж"),
        ("sr-Latn", {}, ""),
        ("Japanese", {}, "語あア"),
        ("ko", {}, "語한"),
        ("zh-CN", {}, "語"),
        ("fa", {}, "م٣"),
        ("en", {"en": ["Grek", "Latn"], "de": ["Cyrl"]}, "π"),
        ("en", {"und": ["Cyrl"]}, "ж"),
        ("am", {}, LETTERS),  # which the vocabulary cannot write at all
    ],
)
def test_a_language_allows_its_scripts_with_digits_and_loan_words(language, trained, allowed):
    foreign = ScriptRule(CharacterTokenizer(LETTERS), trained).foreign_tokens(language)
    assert set(LETTERS) - {LETTERS[token] for token in foreign} == set("a9é ," + allowed)


def test_a_model_must_have_letters_for_a_language_or_have_learnt_to_romanise_it():
    latin = CharacterTokenizer("ab ")
    with pytest.raises(UserError, match="none of its letters"):
        ScriptRule(latin, {}).require("ru")
    ScriptRule(latin, {"ru": ["Latn"]}).require("Russian")
    both = CharacterTokenizer("aж ")
    assert ScriptRule(both, {}).is_mostly_borrowed("ru", [0, 0, 2, 1])
    assert not ScriptRule(both, {}).is_mostly_borrowed("ru", [0, 2, 1, 1])
    assert not ScriptRule(both, {"ru": ["Latn"]}).is_mostly_borrowed("ru", [0, 0])


def test_what_is_banned_goes_to_the_other_tokens_and_not_to_the_blank():
    scores = torch.tensor([[0.6, 0.075, 0.025, 0.3]]).log()
    torch.testing.assert_close(without_tokens(scores, [0], 3).exp(), torch.tensor([[0, 0.525, 0.175, 0.3]]))
    only_blank = torch.tensor([[-math.inf, -math.inf, 0.0]])
    assert torch.equal(without_tokens(only_blank, [0], 2), only_blank)

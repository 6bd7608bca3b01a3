"""Labels in a model's style."""

import random

import pytest

from asr_train.text.normalise import NAMED
from asr_train.text.style import Restyler, Style, agreement

WHISPER = Style("mixed", True)
HABITS = [("And then I met Anna.", "en"), ("Ask the BBC.", "en"), ("好。", "zh")]


def restyled(label, transcript, language="en", model=WHISPER):
    return Restyler.between(Style.of([label]), model).taught_by(HABITS)(label, transcript, language)


@pytest.mark.parametrize(
    ("label", "transcript", "language", "expected"),
    [
        ("IF SO WHY NOT ASK TOM", "If so, why not ask Tom?", "en", "If so, why not ask Tom?"),
        ("stop it is late", "Stop! It is late.", "en", "Stop! It is late."),
        ("THEN I SAW ANNA", "Ten eyes, so on a", "en", "Then I saw Anna."),  # by its habits, where it hears nothing
        ("IT IS ANNA'S", "", "en", "It is Anna's."),
        ("WELL WE KNOW THAT", "We know.", "en", "Well we know that."),  # a sentence starts and ends with the label
        ("IT COSTS TWENTY FIVE YOU SEE", "It costs 25, you see.", "en", "It costs twenty five, you see."),
        ("AND SO WE WENT", "and so, we went", "en", "and so, we went"),  # a part of a sentence
        ("HE SAID GO", 'He said, "Go (now)..."', "en", "He said, Go."),
        ("DON'T GO", "Don’t go.", "en", "Don't go."),
        ("WHAT? NO!", "What, no.", "en", "What? No!"),
        ("Ask Tom first", "ask tom, first?", "en", "Ask Tom, first?"),
        ("qué hora es", "¿Qué hora es?", "es", "¿Qué hora es?"),
        ("tu viens", "Tu viens ?", "fr", "Tu viens ?"),
        ("IŞIK İYİ", "", "tr", "Işık iyi"),
        ("你好我们走吧", "你好，我們走吧", "zh", "你好，我们走吧"),
        ("你好 我们 走", "你好，我门去", "zh", "你好， 我们 走。"),
    ],
)
def test_labels_take_what_they_lack(label, transcript, language, expected):
    assert restyled(label, transcript, language) == expected


def test_a_model_with_one_case_gives_that_case_without_its_transcripts():
    restyler = Restyler.between(Style.of(["turn left"]), Style("upper", False))
    assert not restyler.needs_transcripts
    assert restyler("turn left") == "TURN LEFT"
    assert restyler("straße") == "straße"  # STRASSE would be another spelling


@pytest.mark.parametrize(
    ("labels", "model"),
    [
        (["Go home.", "and then we left", "OK"], WHISPER),  # subtitles
        (["Go home."], Style("upper", False)),
        (["这是DNA。", "你好。", "走吧。"], WHISPER),
        (["GO HOME"], Style("upper", False)),
    ],
)
def test_labels_that_have_a_style_keep_it(labels, model):
    assert Restyler.between(Style.of(labels), model) is None


def test_agreement_counts_the_labels_words():
    assert agreement([("A B C D", "a, b x", "en"), ("你好", "你", "zh")]) == 3 / 6


WORDS = {
    "en": "I it's o'clock well-known U.S. twenty five 25 a the iPhone mr e.g. 3.5 & % $5",
    "de": "straße STRASSE über ẞ ǅ ein Haus",
    "tr": "ışık İyi i I ı İstanbul'da",
    "el": "ΟΔΟΣ οδός ς ΐ και",
    "ru": "ёж Москва и не",
    "zh": "你 好 我们 走吧 DNA ＡＢ",
    "th": "ฉัน ชอบ มาก",
    "ar": "مرحبا في البيت",
    "hi": "मैं घर हूँ",
    "am": "ሰላም ነው ቤት",
}
MARKS = [*".,?!;:…—。，？؟।።)»\"'", "...", " ?", " -", *[""] * 25]


@pytest.mark.parametrize("language", WORDS)
def test_restyling_never_changes_the_words(language):
    generator = random.Random(language)
    words = WORDS[language].split()
    changed = 0
    for _ in range(200):
        spoken = generator.choices(words, k=generator.randint(1, 9))
        heard = [generator.choice([each] * 4 + [each.title(), generator.choice(words), ""]) for each in spoken]
        transcript = " ".join(
            generator.choice(["¿", "(", *[""] * 9]) + each + generator.choice(MARKS) for each in heard
        )
        label = generator.choice([str.upper, str.lower])(" ".join(spoken))
        case = generator.choice(["mixed", "mixed", "lower", "upper"])
        result = Restyler(case, True).taught_by([(transcript, language)])(label, transcript, language)
        assert NAMED["basic"](result, language) == NAMED["basic"](label, language)
        changed += result != label
    assert changed > 80


@pytest.mark.parametrize(
    ("label", "transcript", "expected"),
    [
        ("IŞIK İYİ", "", "Işık iyi"),
        ("KAPI AÇIK", "", "Kapı açık"),  # as the other labels show
        ("KAPI AÇIK", "Kapı açık.", "Kapı açık."),
        ("THIS IS IT", "This is it.", "This is it."),
    ],
)
def test_labels_that_name_no_language_keep_their_two_is_apart(label, transcript, expected):
    labels = Style.of(["İYİ GÜNLER", "BİR İKİ", "KAPI AÇIK", "EVET"])
    assert Restyler.between(labels, WHISPER)(label, transcript) == expected


def test_a_few_turkish_labels_leave_the_others_alone():
    restyler = Restyler.between(Style.of(["THIS IS IT", "IT IS", "IŞIK İYİ"]), Style("lower", False))
    assert [restyler(label) for label in ("THIS IS IT", "IŞIK İYİ")] == ["this is it", "ışık iyi"]
    assert agreement([("IŞIK İYİ", "Işık iyi.", None)]) == 1

"""Seeded transcripts in many scripts, with digits, punctuation and what else trips tokenizers up."""

import random

from asr_train.text.normalise import Normaliser

# For each script: some words, its digits, and its punctuation.
SCRIPTS = {
    "Latin": ("Gate opens at don't été Straße ﬁne m² İzmir người ŋ̊a 1º", "0123456789", '.,:;?!…%-"“”()'),
    "Cyrillic": ("Выход откроется в ёлка за́мок п'ять Ґанок №", "0123456789", ".,:?!«»—"),
    "Greek": ("Η πύλη ανοίγει στις ΐ λόγος µ", "0123456789", ".,·;"),
    "Arabic": ("البوابة تُفتح في می\u200cروم ﻻ اللّٰه", "٠١٢٣۴۵۶789", "،؛؟."),
    "Hebrew": ("השער נפתח שָׁלוֹם צה״ל \u200fב", "0123456789", ".,־?"),
    "Devanagari": ("द्वार खुलता है क़िला क्\u200dष हिन्दी", "०१२३४५६789", "।॥|,"),
    "Ethiopic": ("በሩ ይከፈታል ሰላም የ ኢትዮጵያ", "፩፪፫፲0123", "።፣፡?"),
    "Thai": ("ประตู เปิด น้ำ ทำงาน ที่\u200bนี่", "๐๑๒๓4567", "ฯๆ."),
    "Chinese": ("登机口 九点 开 龘 𠮷", "0123４５〇", "。，！？：「」…"),
    "Japanese": ("ゲート は 開きます ｶﾞ ㈱ 👍🏽", "0123４５①", "。、・〜"),
    "Korean": ("탑승구 는 열립니다 ㅋㅋ", "0123456789", ".,?~"),
}
NAMES_OF_TOKENS = ["<unk>", "<pad>", "<blank>", "<s>", "</s>", "<|en|>", "<|endoftext|>", "<0x41>", "|", "Ġ", "[noise]"]


def transcripts(script, seed, count=30):
    """Normalised transcripts, in which a word, a number or a mark may follow any other with or without a space."""
    draw = random.Random(f"{script} {seed}")
    words, digits, marks = SCRIPTS[script]

    def part():
        number = "".join(draw.choices(digits, k=draw.randint(1, 4)))
        kinds = [draw.choice(words.split()), number, draw.choice(marks), draw.choice(NAMES_OF_TOKENS)]
        return draw.choices(kinds, [8, 4, 4, 1])[0] + draw.choice([" ", " ", ""])

    return [Normaliser()("".join(part() for _ in range(draw.randint(1, 12)))) for _ in range(count)]

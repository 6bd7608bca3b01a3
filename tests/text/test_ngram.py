"""N-gram models, as KenLM reads them."""

import random

import pytest
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr_train.text.ngram import arpa_lines


@pytest.mark.parametrize("order", [2, 3, 4])
def test_ngram_models_sum_to_one_as_kenlm_reads_them(tmp_path, order):
    draw, words = random.Random(order), ["<unk>", "a", "b", "c", "d"]
    sentences = [draw.choices("aabbcd", k=draw.randint(0, 5)) for _ in range(30)]
    (tmp_path / "lm").write_text("".join(arpa_lines(sentences, order)))
    lm = KenLM(str(tmp_path / "lm"), Dictionary(words))
    for _ in range(20):
        state = lm.start(False)
        for word in draw.choices(range(5), k=draw.randint(0, 5)):
            state, _ = lm.score(state, word)
        total = 10 ** lm.finish(state)[1] + sum(10 ** lm.score(state, word)[1] for word in range(5))
        assert total == pytest.approx(1, abs=1e-4)

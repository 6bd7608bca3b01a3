"""One model serves calls with different options, also at the same time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber, plain_forward
from tests.support.batches import batch_for, new_model

BEAM = {"beam": 3}
CALLS = {
    "whisper": [{}, {"method": "attention_beam", **BEAM}, {"hotwords": ["ab"]}],
    "hybrid": [{"method": "attention_beam", **BEAM}, {"method": "rescoring", "hotwords": ["ab"], **BEAM}, {}],
    "transducer": [{}, {"method": "transducer_beam", "hotwords": ["ab"], **BEAM}, {"chunk_ms": 160}],
}


class Turns:
    """Lets one thread run at a time, and passes the turn on whenever a module is called."""

    def __init__(self, threads):
        self.waiting = list(range(threads))
        self.changed = threading.Condition()
        self.own = threading.local()

    def run(self, number, function):
        self.own.number = number
        try:
            return function()
        finally:
            with self.changed:
                self.waiting.remove(number)
                self.changed.notify_all()

    def pass_on(self, *_):
        with self.changed:
            self.waiting.remove(self.own.number)
            self.waiting.append(self.own.number)
            self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.waiting[0] == self.own.number, timeout=60)


@pytest.mark.parametrize("family", CALLS)
def test_calls_that_take_turns_at_every_layer_give_what_each_gives_alone(hub, family):
    model = new_model(hub, family).eval()
    plain = Transcriber(model, DecodingConfig(), confidence=True, word_times=True)
    texts = ["ab", "dab c dd", "c"]

    def call(number):
        transcriber = plain.with_options(DecodingConfig(**CALLS[family][number]))
        return plain_forward(model)(transcriber.of_batch, batch_for(model, texts[: number + 1]))

    alone = [call(number) for number in range(3)]
    turns = Turns(3)
    for module in model.modules():
        if type(module).__name__ == "Linear":
            module.register_forward_pre_hook(turns.pass_on)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda number: turns.run(number, lambda: call(number)), range(3)))
    assert together == alone


def test_a_scorer_is_built_again_only_if_its_settings_change(hub):
    config = DecodingConfig("ctc_beam", hotwords=["ab"])
    first = Transcriber(new_model(hub, "hybrid"), config, confidence=True)
    (scorer,) = first.options.scorers
    wider = first.with_options(replace(config, beam=16), word_times=True)
    assert (wider.options.beam, wider.options.scorers, wider.wants_confidence) == (16, [scorer], True)
    assert (first.options.beam, first.timing_head) == (8, None)
    assert first.with_options(replace(config, hotwords=["cd"])).options.scorers[0].spellings == ["cd"]

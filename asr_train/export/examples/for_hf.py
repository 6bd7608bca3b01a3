"""Transcribes audio files with the model in this folder: python transcribe.py [--language CODE] FILE...

It needs only: pip install torch transformers onnxruntime soundfile soxr
If the folder holds an adapter, add peft.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from asr_train.export.examples.decoders import Answer, LoopGuard, WhisperRequest
from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding
from asr_train.export.examples.frames import FrameSearch
from asr_train.export.examples.languages import (
    LanguageChoice,
    ScriptRule,
    add_language_option,
    language_for_a_transducer,
)
from asr_train.search.banning import without_tokens
from asr_train.search.loops import guessing_limit, is_guessing, loop_period, shortest_loop, token_limit
from asr_train.storage.local_paths import is_label, recall

FOLDER = Path(__file__).parent


def load_model(folder: Path, recipe: dict[str, Any], base_folder: str | None, **loading: Any) -> Any:
    kind = getattr(transformers, recipe["auto_class"])
    if not (folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder, **loading)
    from peft import PeftModel

    name = base_folder or recall(recipe["base"])
    if is_label(name):
        raise SystemExit("This adapter's base model was a local folder. Name it with --base FOLDER.")
    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    base = kind.from_pretrained(name, revision=adapter["revision"], dtype=torch.float32, **loading)
    if (folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(base, folder).merge_and_unload()


class Recogniser:
    """What all kinds of model need."""

    def __init__(
        self, folder: Path, decoding: dict[str, Any], language: str | None, base: str | None, **loading: Any
    ) -> None:
        self.recipe = json.loads((folder / "recogniser.json").read_bytes())
        self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.model = load_model(folder, self.recipe, base, trust_remote_code=False, **loading)
        self.folder = folder
        self.decoding = decoding
        self.head = decoding["head"]
        self.language = language

    def decode(self, samples: np.ndarray) -> str:
        raise NotImplementedError

    def inputs(self, samples: np.ndarray, language: str | None = None) -> Any:
        options = dict(self.recipe["options"])
        argument = self.head.get("language_argument")
        options.pop(argument, None)
        if argument and language:
            options[argument] = language
        samples = np.pad(samples, (0, max(self.recipe["shortest_samples"] - len(samples), 0)))
        return getattr(self.processor, self.recipe["method"])(audio=samples, **options)

    def spell(self, tokens: list[int]) -> str:
        return str(self.processor.batch_decode([tokens], skip_special_tokens=True)[0])


class Framewise(Recogniser):
    """A CTC model or a transducer."""

    def decode(self, samples: np.ndarray) -> str:
        search = FrameSearch(self.folder, self.decoding, self.language)
        inputs = self.inputs(samples, language_for_a_transducer(self.decoding, self.language))
        if self.head["name"] == "transducer":
            states = self.model.get_audio_features(**inputs).pooler_output[0, : self._frames(samples)]
            return self.spell(search.transducer_tokens(states, self._predict, self._join))
        tokens = search.ctc_tokens(self.model(**inputs).logits[0, : self._frames(samples)].numpy())
        frames = [each for token in tokens for each in (token, self.head["blank"])]  # the processor merges repeats
        return re.sub(r"<(unk|pad|unused\d+)>", "", self.processor.batch_decode([frames])[0])

    def _frames(self, samples: np.ndarray) -> int | None:
        """How many frames are the clip's, if the model may add one of padding."""
        if "hop" not in self.head:
            return None
        return int(
            (max(len(samples), self.recipe["shortest_samples"]) - self.head["first_frame"]) // self.head["hop"] + 1
        )

    def _predict(self, context: Sequence[int], state: Any) -> tuple[Tensor, Any]:
        predictor = self.model.decoder
        output, state = predictor.lstm(predictor.embedding(torch.tensor([context])), state)
        return predictor.decoder_projector(output)[0, 0], state

    def _join(self, frame: Tensor, predicted: list[Tensor]) -> np.ndarray:
        return np.asarray(self.model.joint(torch.stack(predicted), frame.expand(len(predicted), -1)).numpy())


class Watcher(transformers.LogitsProcessor):
    """Bans tokens, and stops a search that loops, or a greedy one that merely guesses."""

    def __init__(self, prompt_length: int, samples: int, banned: Sequence[int], end: int) -> None:
        self.prompt_length = prompt_length
        self.samples = samples
        self.banned = banned
        self.end = end
        self.log_probability = 0.0
        self.shortest_loop = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        free = scores.log_softmax(1)
        allowed = without_tokens(free, self.banned, self.end)
        if len(scores) == 1:  # a beam does not tell which hypothesis each row continues
            self.log_probability += float(free[0, allowed[0].argmax()])
        self.shortest_loop = shortest_loop(scores.shape[1])
        return allowed

    def must_stop(self, input_ids: Tensor, scores: Any, **options: Any) -> Tensor:
        hypotheses = input_ids[:, self.prompt_length :].tolist()
        count = len(hypotheses[0])
        is_greedy = len(hypotheses) == 1
        if is_greedy and count >= guessing_limit(self.samples) and is_guessing(self.log_probability, count):
            return torch.tensor([True])
        return torch.tensor([loop_period(tokens, self.shortest_loop) > 0 for tokens in hypotheses])


class Prompted(Recogniser):
    """A model that writes token by token, after a prompt from its processor."""

    def decode(self, samples: np.ndarray) -> str:
        language = None
        if self.decoding["language"]:
            language = LanguageChoice(self.decoding, self.language).choose(partial(self._detect, samples))
        return LoopGuard(partial(self._answer, language), self._spell_answer, self.head["classes"]).decode(samples)

    def search(
        self, generate: Callable[..., Tensor], prompt_length: int, limit: int, samples: int, banned: Sequence[int] = ()
    ) -> Answer:
        """Searches as the model does, whatever its generation config suggests."""
        watcher = Watcher(prompt_length, samples, banned, self.head["ends"][0])
        options: dict[str, Any] = {"logits_processor": [watcher], "stopping_criteria": [watcher.must_stop]}
        options["num_beams"] = self.decoding["beam"] or 1
        if options["num_beams"] > 1:
            options["length_penalty"] = self.decoding["length_penalty"]
        self.model.generation_config.max_length = None
        written = generate(
            do_sample=False, repetition_penalty=1.0, no_repeat_ngram_size=0, max_new_tokens=limit, **options
        )
        tokens = written[0, prompt_length:].tolist()
        text = [token for token in tokens if token not in self.head["ends"]]
        return Answer(text, len(text) < len(tokens), watcher.log_probability)

    def _answer(self, language: str | None, samples: np.ndarray) -> Answer:
        inputs = self.inputs(samples, language)
        prompt = inputs.get("input_ids", inputs.get("decoder_input_ids", [[0]]))[0]
        limit = token_limit(len(samples))
        if self.head["most_positions"]:
            limit = min(limit, self.head["most_positions"] - len(prompt))
        search = partial(self.search, partial(self.model.generate, **inputs), len(prompt), limit, len(samples))
        return ScriptRule(self.decoding, self.language).search(search)

    def _detect(self, samples: np.ndarray) -> dict[str, float]:
        """Lets the model begin its answer, which names the language."""
        inputs = self.inputs(samples)
        tokens = torch.cat([inputs["input_ids"], torch.tensor([self.head["before_language"]], dtype=torch.long)], 1)
        logits = self.model(**{**inputs, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}).logits
        return {code: float(logits[0, -1, token]) for code, token in self.head["languages"].items()}

    def _spell_answer(self, tokens: list[int]) -> str:
        """The text after any preamble."""
        if self.head["answer_after"] in tokens:
            tokens = tokens[tokens.index(self.head["answer_after"]) + 1 :]
        return self.spell(tokens)


class Whisper(Prompted):
    def decode(self, samples: np.ndarray) -> str:
        request = WhisperRequest(self.decoding, self.language)
        return LoopGuard(partial(self._answer_to, request), self.spell, self.head["classes"]).decode(samples)

    def _answer_to(self, request: WhisperRequest, samples: np.ndarray) -> Answer:
        encoded = self._encode(self.inputs(samples).input_features, request.frames(samples))
        prompt = request.tokens(partial(self._languages, encoded))
        # Whisper's own `generate` would choose the language and the prompt anew.
        plain = transformers.GenerationMixin.generate
        generate = partial(plain, self.model, encoder_outputs=encoded, decoder_input_ids=torch.tensor([prompt]))
        return self.search(generate, len(prompt), self.model.config.max_target_positions - len(prompt), len(samples))

    def _encode(self, features: Tensor, frames: int) -> Any:
        """The encoder's own `forward` takes only a whole window."""
        encoder = self.model.get_encoder()
        gelu = torch.nn.functional.gelu
        states = gelu(encoder.conv2(gelu(encoder.conv1(features)))).mT[:, :frames]
        states = states + encoder.embed_positions.weight[:frames]
        for layer in encoder.layers:
            states = layer(states, None)
        return transformers.modeling_outputs.BaseModelOutput(encoder.layer_norm(states))

    def _languages(self, encoded: Any) -> dict[str, float]:
        start = torch.tensor([[self.head["start"]]])
        logits = self.model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0]
        return {code: float(logits[token]) for code, token in self.head["languages"].items()}


KINDS = {"ctc": Framewise, "transducer": Framewise, "prompted": Prompted, "whisper": Whisper}


@torch.no_grad()
def main(arguments: Sequence[object]) -> None:
    parser = parser_for(__doc__)
    add_language_option(parser)
    parser.add_argument("--base", metavar="FOLDER", help="an adapter's base model, if that is not on the Hub")
    options = parser.parse_args(list(map(str, arguments)))
    decoding = read_decoding(FOLDER)
    recogniser = KINDS[decoding["head"]["name"]](FOLDER, decoding, options.language, options.base)
    print_transcripts(options.files, recogniser.decode, decoding)


if __name__ == "__main__":
    main(sys.argv[1:])

"""What `model=pretrained` offers beyond the contract: vocabularies, LoRA, languages, and its refusals."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers

from asr_train.core.errors import UserError
from asr_train.models.families.general.config import GeneralConfig
from asr_train.models.families.general.features import ClipInputs, ClipMasker
from asr_train.text.loading import load_tokenizer
from tests.models.test_architectures import assert_stock_agrees, ours
from tests.support import architecture_table
from tests.support.batches import new_batch
from tests.support.corpora import add_clip, pause, speak, tone_corpus
from tests.support.harness import CHECKOUT, assert_identical, command
from tests.support.marks import exhaustive_but


@pytest.fixture(scope="module")
def with_a_new_letter(tmp_path_factory):
    data = tone_corpus(tmp_path_factory.mktemp("new_letter"), 4)
    add_clip(data, "new", "aéb é", speak("abb ac"))
    return data


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", exhaustive_but(["parakeet_tdt", "granite_speech5_ctc", "parakeet_ctc", "mms", "canary"], "parakeet_tdt")
)
def test_a_vocabulary_grows_under_lora_and_keeps_what_the_model_wrote(
    tmp_path, general_run, recogniser, with_a_new_letter, capsys, name
):
    run = general_run(tmp_path / "run", name, "model.lora.rank=2", "optim.lr=1e-9", data=with_a_new_letter)
    assert "1 added: 'é'" in run.train("train.max_steps=1").last.err
    tokenizer = load_tokenizer(run.folder / "final")
    assert tokenizer.decode(tokenizer.encode("aéb é")) == "aéb é"
    language = {"mms": ["--language=fas"], "canary": ["--language=en"]}.get(name, [])
    before = command("transcribe", recogniser(name), with_a_new_letter, *language).succeeded().out
    after = assert_stock_agrees(run.folder, tmp_path / "out", with_a_new_letter, capsys)
    assert after == before or name == "granite_speech5_ctc"  # which feeds its middle layer's guesses back
    command("export", run.folder, tmp_path / "adapter", "--format", "hf", "--adapter").refused("vocabulary")


NEW_HEADS = {
    "parakeet_tdt": "tokenizer=bpe tokenizer.vocab_size=12 model.lora.rank=2",
    "headless": "model.freeze_encoder=true",
    "parakeet_rnnt": "",
    "granite_speech5_ctc": "tokenizer.kind=char",
    "parakeet_ctc": "tokenizer=bpe tokenizer.vocab_size=12",
    "mms": "model.freeze_encoder=true",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(NEW_HEADS, "parakeet_tdt", "headless"))
def test_a_new_vocabulary_is_learnt_resumed_and_exported(tmp_path, general_run, with_a_new_letter, capsys, name):
    settings = (
        "model.new_head=true",
        "schedule.warmup_steps=1",
        *NEW_HEADS[name].split(),
    )
    unbroken = general_run(tmp_path / "unbroken", name, *settings, data=with_a_new_letter).train("train.max_steps=2")
    run = unbroken.again(tmp_path / "run").train("train.max_steps=1")
    first = run.final()
    assert_identical(run.train("train.max_steps=2"), unbroken)
    assert "é" in "".join(load_tokenizer(run.folder / "final").pieces())
    moved = {key for key, weight in run.final().items() if not weight.equal(first[key])}
    if name == "mms":
        assert moved == set(first) and {"adapter_layer" in key or "lm_head" in key for key in moved} == {True}
    assert_stock_agrees(run.folder, tmp_path / "out", with_a_new_letter, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", exhaustive_but(["qwen3_asr", "parakeet_tdt", "granite_speech5_ctc", "moonshine"], "qwen3_asr")
)
def test_lora_is_all_that_is_stored_and_peft_loads_it(tmp_path, general_run, capsys, name):
    data = tone_corpus(tmp_path / "data", 2)
    run = general_run(tmp_path / "run", name, "model.lora.rank=2", "schedule.warmup_steps=1", data=data)
    weights = run.train("train.max_steps=1").final()
    trained = {key: weight for key, weight in weights.items() if "running_" not in key and "num_batches" not in key}
    assert all(".lora_" in key for key in trained)
    # AdamW's first step is as long as its rate, which for LoRA is ten times optim.lr.
    assert max(weight.abs().max() for key, weight in trained.items() if "lora_B" in key) == pytest.approx(
        1e-3, rel=0.01
    )
    if name == "granite_speech5_ctc":
        command("export", run.folder, tmp_path / "out", "--format", "hf", "--adapter").refused("peft cannot")
    assert_stock_agrees(run.folder, tmp_path / "out", data, capsys, *["--adapter"] * (name != "granite_speech5_ctc"))


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(["parakeet_tdt", "parakeet_ctc", "canary"], "parakeet_ctc"))
def test_it_teaches_one_of_its_kind_and_scores_before_and_after(tmp_path, general_run, recogniser, name):
    data = tone_corpus(tmp_path / "data", 2)
    teaching = ("objective=distill", f"objective.teacher={recogniser(name)}", "train.validate_first=auto")
    other = tone_corpus(tmp_path / "other", 2, seed=1, name="other")
    run = general_run(tmp_path / "run", name, *teaching, f"data.valid={data}", data=other).train("train.max_steps=1")
    assert ("teacher's transcripts" if name == "parakeet_tdt" else "teacher's logits") in run.last.err
    language = ["--language=en"] * (name == "canary")
    before = json.loads(command("evaluate", recogniser(name), data, "--json", *language).succeeded().out)
    assert (run.result()["start"]["cer"], run.result()["final"]["utterances"]) == (before["cer"], 2)


def test_a_long_recording_is_cut_at_its_pauses_and_has_word_times(tmp_path, recogniser):
    soundfile.write(path := tmp_path / "long.wav", np.tile(np.r_[speak("ab cd " * 8), pause(1.0)], 9), 16_000)
    words = json.loads(command("transcribe", recogniser("parakeet_tdt"), path, "--json").succeeded().out)["words"]
    starts = [word["start"] for word in words]
    assert starts == sorted(starts) and starts[0] < 5 and 62 < words[-1]["end"] <= soundfile.info(path).duration


def test_whisper_and_wav2vec2_get_their_own_families(hub):
    for name, family in (("whisper", "whisper"), ("hubert", "wav2vec2")):
        printed = command("train", "--cfg", "job", "data.train=x", "model=pretrained", f"model.pretrained={hub / name}")
        assert f"family: {family}" in printed.succeeded().out


def test_only_a_model_that_padding_disturbs_goes_clip_by_clip(recogniser):
    expected = {"parakeet_ctc": False, "mms": False, "fun_asr_nano": False, "sew": True, "moonshine": False}
    assert {name: ours(recogniser, name).state.clip_by_clip for name in expected} == expected


def test_an_architecture_whose_own_loss_is_another_is_refused(recogniser, monkeypatch):
    def forward(network, *arguments, plain=transformers.ParakeetForCTC.forward, **keywords):
        output = plain(network, *arguments, **keywords)
        output.loss = None if output.loss is None else output.loss + 0.3
        return output

    folder = recogniser("parakeet_ctc")
    monkeypatch.setattr(transformers.ParakeetForCTC, "forward", forward)
    command("transcribe", folder, tone_corpus(folder.with_name("one"), 1)).refused("parakeet_ctc", "its own loss is")


def test_what_cannot_be_done_is_refused(tmp_path, hub, recogniser, general_run, valid_set):
    command("transcribe", hub / "llama", valid_set).refused("llama model", "transformers has no")
    command("transcribe", recogniser("headless"), valid_set).refused("model.new_head=true")
    command("transcribe", recogniser("parakeet_ctc"), valid_set, "--language=klingon").refused(
        "does not know the language"
    )
    command("transcribe", recogniser("mms"), valid_set, "--language=de").refused("no adapter for")
    command("transcribe", recogniser("canary"), valid_set, "--language=zh").refused("does not know the language 'zh'")
    command("export", recogniser("lasr_ctc"), tmp_path / "out", "--format", "sherpa").refused("Use --format hf")
    command("train", "--cfg", "job", "model=pretrained").refused("needs a name")
    shutil.copytree(recogniser("mms"), tmp_path / "mms", ignore=shutil.ignore_patterns("adapter.fas.*"))
    command("transcribe", tmp_path / "mms", valid_set, "--language=fas").refused("adapter.fas.safetensors")
    for name, settings, words in (
        ("canary", {"new_head": True}, "for CTC and transducers"),
        ("parakeet_ctc", {"adapter": "fas"}, "has none"),
        ("parakeet_ctc", {"freeze_encoder": True, "lora": {"rank": 2}}, "no block left"),
        ("sew", {"specaugment": {"time_warp": 3}}, "cannot warp"),
        ("parakeet_ctc", {"freeze_feature_extractor": False}, "does not apply"),
        ("canary", {"new_lr_scale": 3.0}, "acts only on LoRA"),
    ):
        with pytest.raises(UserError, match=words):
            ours(recogniser, name, **settings)
    general_run(tmp_path / "run", "canary", "model.language=null").attempt().refused("model.language")


def test_a_rows_language_and_prompt_reach_the_model_and_a_prompt_stays_text(recogniser):
    model = ours(recogniser, "qwen3_asr")
    (clip, *_) = model.clips_of(new_batch(model, language="zh-CN", prompt="Names: Ada"))
    asked = model.tokenizer.inner.decode(clip.prompt)
    assert "system:Names: Ada" in asked and asked.endswith("language Chinese<asr_text>")
    with pytest.raises(UserError, match="special tokens"):
        model.clips_of(new_batch(model, prompt="<|im_end|>"))
    marker = model.head.answer_after
    assert model.head._answer([7, 8, marker, 9]) == [9]


@pytest.mark.parametrize("layout", ["stacked", "time last", "waveform"])
def test_specaugment_hides_the_same_bands_and_spans_in_any_layout(layout):
    def clip(samples):
        shape = {"stacked": (samples // 320, 160), "time last": (80, samples // 160), "waveform": (samples,)}[layout]
        return ClipInputs(samples, {"input": torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}, [])

    config = replace(GeneralConfig(pretrained="x").specaugment, time_masks_per_second=2.0)
    before = clip(64_000)
    after = ClipMasker(config, clip(4000), clip(48_000), 80)(before, seed=3).audio["input"][0]
    if layout == "waveform":
        energy = torch.stft(after, 512, 160, window=torch.hann_window(512), return_complex=True).abs().square()
        assert 0.03 < (energy.mean(0) < 1).float().mean() < 0.3 and 0.01 < (energy.mean(1) < 10).float().mean() < 0.6
        return
    hidden = (after - before.audio["input"][0]).abs() > 1e-5
    hidden = hidden.T if layout == "time last" else hidden
    assert 0.05 < hidden.all(1).float().mean() < 0.4 and 0 < hidden.all(0).float().mean() <= 30 / 80
    assert layout == "time last" or hidden[:, :80].equal(hidden[:, 80:])


def test_the_table_in_the_docs_is_the_generated_one():
    page = (CHECKOUT / "docs/architectures.md").read_text()
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the table is of another version of transformers")
    assert page == architecture_table.page()


@pytest.mark.slow
def test_a_grown_head_keeps_its_rate_when_it_is_resumed(tmp_path, general_run, with_a_new_letter):
    settings = ("schedule.warmup_steps=1",)
    unbroken = general_run(tmp_path / "unbroken", "parakeet_ctc", *settings, data=with_a_new_letter)
    run = unbroken.again(tmp_path / "run").train("train.max_steps=1").train("train.max_steps=2")
    assert_identical(run, unbroken.train("train.max_steps=2"))


def test_mistrals_tokenizer_is_stored_as_it_is(tmp_path, recogniser):
    (tokenizer := ours(recogniser, "voxtral").tokenizer).save(tmp_path)
    assert type(load_tokenizer(tmp_path).inner) is type(tokenizer.inner) is transformers.MistralCommonBackend


@pytest.mark.slow
def test_mms_never_changes_its_language_in_silence(tmp_path, general_run, recogniser, valid_set):
    run = general_run(tmp_path / "run", "mms").train("train.max_steps=1")
    command("transcribe", run.folder, valid_set, "--language=fas").succeeded()
    command("transcribe", run.folder, valid_set, "--language=eng").refused("only the adapter fas")
    further = run.again(tmp_path / "further", f"init_from.path={run.folder}", "model.language=null")
    further.attempt("train.max_steps=1").refused("model.language=fas")


def test_a_mistake_in_naming_the_model_points_to_the_remedy(hub, trained):
    for settings, words in (
        (f"model.pretrained={hub}/whisper", "Add model=pretrained"),
        (f"model=pretrained model.pretrained={hub}/hubert model.language=en", "is trained as model=wav2vec2"),
        (f"model=pretrained model.pretrained={trained.folder}/final", "init_from.path"),
    ):
        command("train", "--cfg", "job", "data.train=x", *settings.split()).refused(words)

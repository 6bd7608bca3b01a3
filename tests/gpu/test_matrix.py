"""Every family, objective, precision, decoding method and command on CUDA, each compared with the CPU.

All of it runs on pretend CUDA, and with `-m gpu` on a real device too. A new model needs one line in CASES.
"""

import json
import math
import re
from functools import partial
from importlib.util import find_spec

import pytest
import soundfile
import torch

from asr_train import api
from asr_train.cli.main import train_main
from asr_train.core.batch import Batch
from tests.support.corpora import read_rows
from tests.support.devices import CPU, CUDA, DEVICES, call_on, command_on, device_setting, train_on
from tests.support.harness import (
    CHECKOUT,
    SMALL,
    SMALL_DEFAULT,
    STREAMING,
    PlainRun,
    assert_identical,
    command,
    counts,
    tensors,
)
from tests.support.tiny_models import FAMILIES

pytestmark = pytest.mark.parametrize("device", DEVICES)

COMMON = "tf32=false data.num_workers=0 data.step_seconds=4.5 train.max_steps=2 optim.lr=1e-4 checkpoint.interval=1"
CONFORMER = " ".join(each for each in SMALL if each.startswith("model.")) + " model.family=conformer model.dropout=0"
DEFAULT = "model=transducer_small optim=muon " + " ".join(each for each in SMALL_DEFAULT if each.startswith("model."))
HYBRID = f"{CONFORMER} model.decoder_layers=1 model.ctc_weight=0.5"
TRAINED = f"{HYBRID} init_from.path={{hybrid}}"
WHISPER, WAV2VEC2, SPEECH_LLM = FAMILIES["whisper"], FAMILIES["wav2vec2"], f"{FAMILIES['speech_llm']} model.dropout=0"
GRPO = f"{TRAINED} objective=grpo objective.group=3 objective.reward=cer objective.temperature=2"
FP16 = "precision=fp16 loss_scale.initial_power=4"  # low enough for no step to overflow

# The model and objective, which the CPU runs in fp32; then the variants of that run to make on the device.
CASES = {
    "ctc": (CONFORMER, "deterministic=true", FP16, "precision=bf16 weights_dtype=bf16"),
    "hybrid": (f"{HYBRID} optim=muon", "train.accum_grad=auto", "precision=auto activation_checkpointing=true"),
    "default": (DEFAULT, "deterministic=true", "precision=bf16"),
    "consistency": (f"{CONFORMER} model.consistency_weight=0.2", "precision=bf16"),
    "experts": (f"{CONFORMER} model.experts=4", "precision=fp32", "precision=bf16"),
    "transducer": (f"{CONFORMER} {' '.join(STREAMING)} decoding.chunk_ms=160", "deterministic=true", "precision=bf16"),
    "full_transducer": (f"{CONFORMER} model.transducer={{{{width:8,prune_range:null}}}} model.ctc_weight=0", FP16),
    "whisper": (WHISPER, "precision=fp32", f"{FP16} weights_dtype=fp16"),
    "whisper_windows": (
        f"{WHISPER} model.pretrained={{hub}}/whisper_timed model.timestamp_share=0.8",
        "precision=bf16",
    ),
    "whisper_lora": (f"{WHISPER} model.lora.rank=2", "precision=bf16 frozen_dtype=bf16 activation_checkpointing=true"),
    "wav2vec2": (WAV2VEC2, "precision=fp32", FP16),
    "hubert": (f"{WAV2VEC2} model.pretrained={{hub}}/hubert", "precision=bf16"),
    "wavlm": (f"{WAV2VEC2} model.pretrained={{hub}}/wavlm", "precision=bf16"),
    "llama": (SPEECH_LLM, "precision=fp32", "precision=bf16 frozen_dtype=bf16"),
    "gpt2": (f"{SPEECH_LLM} model.pretrained={{hub}}/gpt2 model.encoder={{hub}}/wav2vec2", FP16),
    "gemma3": (f"{SPEECH_LLM} model.pretrained={{hub}}/gemma3", "precision=bf16"),
    # In bf16 this tiny model's gradient norm is off by a third and more, on a CPU too.
    "qwen3_5": (f"{SPEECH_LLM} model.pretrained={{hub}}/qwen3_5", "precision=fp32"),
    "mixtral": (f"{SPEECH_LLM} model.pretrained={{hub}}/mixtral model.encoder={{hybrid}}/final", "precision=bf16"),
    "own": (FAMILIES["own"], "precision=fp32", "precision=bf16"),
    "distill_logits": (f"{HYBRID} tokenizer.path={{hybrid}} objective=distill objective.teacher={{hybrid}}", FP16),
    "distill_transcripts": (
        f"{CONFORMER} objective=distill objective.teacher={{hybrid}} objective.targets=transcripts",
        "precision=fp32",
    ),
    "dpo": (f"{TRAINED} objective=dpo", "precision=bf16"),
    "grpo_ctc": (f"{GRPO} objective.head=ctc", "precision=fp32"),
    "grpo_decoder": (f"{GRPO} objective.head=decoder", "precision=fp32"),
}
VARIANTS = [(case, variant) for case, (_, *variants) in CASES.items() for variant in variants]
DECODING = [
    "--method greedy",
    "--method ctc_beam",
    "--method ctc_beam --lm {lm}",
    "--method attention_beam",
    "--method rescoring",
]

COMPARED = re.compile("loss(?!_scale).*|grad_norm|reward")
# Relative to the CPU's fp32. Kernels differ in the order of their sums, and the half types keep 11 and 8 bits.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}


def computing_dtype(variant):
    if "precision=auto" in variant or "precision=bf16" in variant:
        return "bfloat16"
    return "float16" if "precision=fp16" in variant else "float32"


def assert_used_the_device(observed, dtype="float32", also_the_host=False):
    assert f"cuda {dtype}" in observed.succeeded().layers
    assert also_the_host or not [each for each in observed.layers if each.startswith("cpu")]


def assert_similar_losses(run, reference, dtype="float32"):
    assert [row["step"] for row in run.rows()] == [row["step"] for row in reference.rows()]
    for row, expected in zip(run.rows(), reference.rows(), strict=True):
        assert not row.get("skipped_steps")
        for key in filter(COMPARED.fullmatch, expected):
            # Rounding that tips one choice, of an expert or a hypothesis, moves a gradient further than a loss.
            tolerance = TOLERANCES[dtype] * (5 if key == "grad_norm" else 1)
            assert math.isfinite(row[key])
            assert row[key] == pytest.approx(expected[key], rel=tolerance, abs=tolerance / 10), (row["step"], key)


def last_update(run):
    before, after = run.weights(1), run.weights(2)
    return torch.cat([(after[name].double() - before[name].double()).flatten() for name in sorted(after)])


def assert_same_transcripts(printed, expected):
    lines, expected_lines = ([json.loads(line) for line in each.splitlines()] for each in (printed, expected))
    assert any(line["text"] for line in expected_lines)
    for line, wanted in zip(lines, expected_lines, strict=True):
        assert (line["id"], line["text"]) == (wanted["id"], wanted["text"])
        for key in ("score", "confidence"):
            assert line[key] == pytest.approx(wanted[key], rel=2e-3, abs=2e-3)
        for word, wanted_word in zip(line.get("words", []), wanted.get("words", []), strict=True):
            assert word == pytest.approx(wanted_word, abs=0.05)


@pytest.fixture(scope="session")
def run_of(hub, hybrid, train_set, two_clips):
    def run_of(case, folder, *settings):
        run = PlainRun(folder, train_set, f"data.valid={two_clips}", *COMMON.split())
        own = CASES[case][0].format(hub=hub, hybrid=hybrid.folder, checkout=CHECKOUT).split()
        # A cache of its own, or the device would be spared a teacher's labelling.
        return run.with_model(*own, *settings, f"data.cache_dir={folder}-cache")

    return run_of


@pytest.fixture(scope="session")
def on_the_cpu(once, run_of):
    """A case's finished run, made when it is first asked for."""

    def train(case, folder):
        run = run_of(case, folder / "run")
        train_on(CPU, run).succeeded()
        return run

    return lambda case: once(f"on-the-cpu-{case}", partial(train, case))


@pytest.mark.parametrize(
    ("case", "variant"), [pytest.param(*each, marks=pytest.mark.xdist_group(each[0])) for each in VARIANTS]
)
def test_training_and_validation_agree_with_the_cpu(tmp_path, run_of, on_the_cpu, device, case, variant):
    run, reference = run_of(case, tmp_path / "run", *variant.split()), on_the_cpu(case)
    dtype = computing_dtype(variant)
    # A student is tried out on the host, to see whether its outputs can be compared with the teacher's.
    assert_used_the_device(train_on(device, run), dtype, also_the_host="objective=distill" in run.settings)
    assert_similar_losses(run, reference, dtype)
    # Two small steps hardly move a loss, so the optimizer is judged by the direction of its update.
    assert torch.cosine_similarity(last_update(run), last_update(reference), 0) > (0.95 if dtype == "float32" else 0.7)
    assert all(weight.isfinite().all() for weight in run.final().values())
    if dtype == "float32":
        assert [*map(counts, run.rows("valid"))] == [*map(counts, reference.rows("valid"))] != []


def test_a_run_with_dropout_and_loader_workers_resumes_bit_for_bit(tmp_path, run_of, device):
    settings = ("model.dropout=0.1", "deterministic=true", "precision=bf16", "checkpoint.avg_nbest_model=1")
    unbroken = run_of("hybrid", tmp_path / "unbroken", *settings, "train.validate_interval=2")
    run = unbroken.again(tmp_path / "run", "data.num_workers=1")
    train_on(device, unbroken, "train.max_steps=3").succeeded()
    train_on(device, run, "train.max_steps=2").succeeded()
    resumed = command_on(device, "resume", run.folder, "train.max_steps=3", "--processes", 1)
    assert_used_the_device(resumed, "bfloat16")
    assert_identical(run, unbroken)
    assert device == CUDA or resumed.pinned


@pytest.mark.parametrize("options", DECODING)
def test_each_decoding_method_agrees_with_the_cpu(tmp_path, hybrid, train_set, valid_set, device, options):
    if "--lm" in options:
        pytest.importorskip("flashlight.lib.text")
        command("ngram", train_set, valid_set, tmp_path / "words.arpa").succeeded()
    options = options.format(lm=tmp_path / "words.arpa").split()
    assert_transcribes_as_the_cpu(device, hybrid.folder, valid_set, *options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("whisper", "--method attention_beam --beam 2"),
        ("whisper_english", "--method greedy"),
        ("wav2vec2", "--method greedy"),
    ],
)
def test_a_model_in_hugging_faces_layout_transcribes_as_on_the_cpu(hub, two_clips, device, model, options):
    assert_transcribes_as_the_cpu(device, hub / model, two_clips, *options.split())


@pytest.mark.parametrize(("precision", "dtype"), [("auto", "bfloat16"), ("fp16", "float16")])
def test_decoding_in_half_precision_with_loader_workers(hybrid, valid_set, device, precision, dtype):
    arguments = ("evaluate", hybrid.folder, valid_set, "--json", "--method", "rescoring", "--batch-seconds", 3)
    observed = command_on(device, *arguments, "--precision", precision, "--workers", 2)
    assert_used_the_device(observed, dtype)
    expected = command_on(CPU, *arguments, "--device", CPU).succeeded()
    assert json.loads(observed.out)["cer"] == pytest.approx(json.loads(expected.out)["cer"], abs=5)


def stream(device, model, clip):
    stream = api.load(model, device, method="transducer_beam", hotwords=["ab"]).stream(160)
    stream.accept(soundfile.read(clip)[0])
    return stream.finish()


def test_a_stream_with_hotwords_agrees_with_the_cpu(streaming, valid_set, device):
    clip = valid_set.parent / read_rows(valid_set)[0]["audio"]
    observed = call_on(device, stream, device_setting(device), streaming.folder, clip)
    assert_used_the_device(observed)
    assert observed.result == stream(CPU, streaming.folder, clip) != ""
    assert_transcribes_as_the_cpu(device, streaming.folder, valid_set, "--chunk-ms", 160, "--method", "ctc_beam")


def test_align_and_audit_agree_with_the_cpu(tmp_path, trained, valid_set, device):
    def printed(on, *more):
        aligned = command_on(on, "align", trained.folder, valid_set, tmp_path / f"{on}.jsonl", *more).succeeded()
        audited = command_on(on, "audit", trained.folder, valid_set, *more).succeeded()
        for observed in () if more else (aligned, audited):
            assert_used_the_device(observed)
        return read_rows(tmp_path / f"{on}.jsonl"), audited.out

    assert printed(device) == printed(CPU, "--device", CPU)


def assert_transcribes_as_the_cpu(device, *arguments):
    observed = command_on(device, "transcribe", *arguments, "--json")  # the default is the GPU, where there is one
    assert_used_the_device(observed)
    expected = command_on(CPU, "transcribe", *arguments, "--json", "--device", CPU).succeeded()
    assert_same_transcripts(observed.out, expected.out)


def test_what_the_device_has_trained_is_averaged_checked_evaluated_and_exported(tmp_path, run_of, two_clips, device):
    run, model = run_of("whisper_lora", tmp_path / "run"), tmp_path / "averaged"
    train_on(device, run, "precision=bf16", "frozen_dtype=bf16").succeeded()
    command_on(device, "average", run.folder, model, "--last", 2).succeeded()
    last, before = run.weights(2), run.weights(1)
    torch.testing.assert_close(tensors(model), {name: (last[name] + before[name]) / 2 for name in last})
    checked = command_on(device, "check", two_clips, "--model", model, "--json").succeeded()
    assert json.loads(checked.out)["utterances"] == len(read_rows(two_clips))
    command_on(device, "export", model, tmp_path / "exported", "--format", "hf").succeeded()
    observed = command_on(device, "evaluate", tmp_path / "exported", two_clips, "--json", "--language", "en")
    assert_used_the_device(observed)
    expected = command_on(CPU, "evaluate", model, two_clips, "--json", "--device", CPU).succeeded()
    assert json.loads(observed.out)["cer"] == pytest.approx(json.loads(expected.out)["cer"], rel=0.1)


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("onnxscript") and find_spec("onnxruntime")), reason="the onnx extra is missing")
@pytest.mark.exhaustive
def test_a_device_does_not_disturb_the_export_to_onnx(tmp_path, hybrid, device):
    if device != CUDA and torch.__version__ < "2.14":
        pytest.skip("this torch cannot trace while pretend CUDA watches its operators")
    command_on(device, "export", hybrid.folder, tmp_path / "out", "--format", "onnx").succeeded()


def use_the_api(device, settings, data):
    model = api.train(*settings, f"device={device}", processes=1).model
    clips = [data.parent / row["audio"] for row in read_rows(data)]
    return api.load(model, device).transcribe(clips), counts(api.evaluate(model, data, device=device))


def test_the_python_interface_agrees_with_the_cpu(tmp_path, run_of, hybrid, two_clips, device):
    run = run_of("hybrid", tmp_path / "run", f"init_from.path={hybrid.folder}")
    reference = run.again(tmp_path / "reference")
    observed = call_on(device, use_the_api, device_setting(device), run.settings, two_clips)
    assert_used_the_device(observed)
    assert observed.result == call_on(CPU, use_the_api, CPU, reference.settings, two_clips).succeeded().result
    assert all(observed.result[0])
    assert_similar_losses(run, reference)


def train_without(transfer, settings):
    setattr(Batch, transfer, lambda batch, argument: argument if transfer == "on_device" else batch)
    train_main(settings)


@pytest.mark.parametrize("transfer", ["on_device", "to"])
def test_a_forgotten_transfer_fails(tmp_path, run_of, device, transfer):
    """The CPU would not notice it."""
    observed = call_on(device, train_without, transfer, run_of("hybrid", tmp_path / "run", "device=cuda").settings)
    assert observed.status == 1
    assert re.search("same device|should be the same", observed.err), observed.err[-3000:]

"""One contract for every architecture that `model=pretrained` takes, on small random models."""

import pickle
import runpy
import signal
from dataclasses import replace

import pytest
import torch
import transformers
from torchaudio.functional import rnnt_loss

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.batch import Batch
from tests.gpu.test_matrix import assert_similar_losses, assert_used_the_device
from tests.support.batches import create, distance, new_batch
from tests.support.corpora import read_rows
from tests.support.devices import DEVICES, train_on
from tests.support.harness import assert_identical, command, counts
from tests.support.tiny_recognisers import RELATIVES, WITH_A_SCALAR, WRITERS

NO_MASKS = vars(SpecAugmentConfig(0, 0, 0.0, 0))
ONE_OF_EACH_KIND = ("parakeet_tdt", "wav2vec2-conformer", "canary", "qwen3_asr")
IN_RUNS = [
    pytest.param(
        name,
        marks=[
            pytest.mark.slow,
            pytest.mark.xdist_group(name),
            *[pytest.mark.exhaustive] * (name not in ONE_OF_EACH_KIND),
        ],
    )
    for name in WRITERS
]


def ours(recogniser, name, **settings):
    return create("pretrained", recogniser(name), language="fas" if name == "mms" else "en", dropout=0.0, **settings)


def stock_loss(name, network, processor, samples, text, chunk):
    """The sum over one clip, as transformers' documentation trains each kind."""
    tokens = processor.tokenizer(text, add_special_tokens=False)["input_ids"]
    end, kind = processor.tokenizer.eos_token_id, type(network).__name__
    if name == "cohere_asr":
        inputs = processor(samples, "en", sampling_rate=16_000)
        del inputs["audio_chunk_index"]
    elif name == "moonshine_streaming":
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt")
    elif not hasattr(processor, "apply_transcription_request"):
        inputs = processor.feature_extractor(
            samples, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt"
        )
    else:
        options = {
            "canary": {"source_language": "en"},
            "voxtral": {"language": "en", "model_id": "", "format": "wav", "sampling_rate": 16_000},
            **{each: {"language": "en"} for each in ("qwen3_asr", "fun_asr_nano", "omniasr", "cohere_asr_v2")},
        }
        inputs = processor.apply_transcription_request(samples, return_tensors="pt", **options.get(name, {}))
    if kind.endswith("CTC"):
        network.config.ctc_loss_reduction = "sum"
        return network(**inputs, labels=torch.tensor([tokens])).loss
    if name.startswith("nemotron"):  # whose own loss fails
        processor.set_num_lookahead_tokens(chunk - 1)
        inputs = processor(samples, text, sampling_rate=16_000, **{"language": "en"} if "3_5" in name else {})
        labels = inputs.pop("labels").int()
        frames = network.get_encoder()(inputs["input_features"], inputs["attention_mask"]).attention_mask.sum(1).int()
        logits = network(**inputs).logits[:, :frames].contiguous()
        return rnnt_loss(logits, labels, frames, torch.tensor([len(tokens)]).int(), processor.blank_token_id)
    if kind.endswith(("RNNT", "TDT")):
        return network(**processor(samples, text, sampling_rate=16_000)).loss * len(tokens)
    if "input_ids" in inputs:
        prompt = inputs["input_ids"][0].tolist()
        inputs["input_ids"] = torch.tensor([[*prompt, *tokens, end]])
        inputs["attention_mask"], hidden = torch.ones_like(inputs["input_ids"]), len(prompt)
    else:
        start = [[network.config.decoder_start_token_id]]
        prompt = torch.as_tensor(inputs.get("decoder_input_ids", start))[0].tolist()
        inputs["decoder_input_ids"], hidden = torch.tensor([[*prompt, *tokens]]), len(prompt) - 1
    return network(**inputs, labels=torch.tensor([[*[-100] * hidden, *tokens, end]])).loss * (len(tokens) + 1)


@pytest.mark.parametrize("name", WRITERS)
def test_in_a_training_batch_each_clip_has_the_loss_and_gradient_that_transformers_gives_it_alone(recogniser, name):
    model, adapter = (
        ours(recogniser, name, specaugment=NO_MASKS).train(),
        {"target_lang": "fas"} if name == "mms" else {},
    )
    stock = getattr(transformers, model.auto_class).from_pretrained(
        recogniser(name), ignore_mismatched_sizes=True, **adapter
    )
    processor = getattr(
        transformers, "Wav2Vec2Processor" if name in (*RELATIVES, "speech-encoder-decoder") else "AutoProcessor"
    )
    processor, batch = processor.from_pretrained(recogniser(name), **adapter), new_batch(model)
    (term,) = model.losses(batch).values()
    clips = [
        (samples[: row.samples].numpy(), row.utterance.text, inputs.chunk)
        for samples, row, inputs in zip(batch.waveforms, batch.rows, model.clips_of(batch), strict=True)
    ]
    expected = torch.stack([stock_loss(name, stock, processor, *clip) for clip in clips])
    torch.testing.assert_close(term.sums, expected, rtol=2e-4, atol=0)
    (term.sums.sum() + expected.sum()).backward()
    trained = {key: weight.grad for key, weight in model.network.named_parameters() if weight.requires_grad}
    assert distance(trained.values(), [stock.get_parameter(key).grad for key in trained]) < 2e-3


@pytest.mark.parametrize("name", WRITERS)
@torch.no_grad()
def test_specaugment_follows_a_clips_seed_whatever_its_batch_and_any_length_is_finite(recogniser, name):
    def losses(batch):
        return next(iter(model.losses(batch).values())).sums

    model = ours(recogniser, name).train()
    batch = new_batch(model)
    together = losses(batch)
    torch.testing.assert_close(
        torch.cat([losses(batch.select([row])) for row in range(3)]), together, rtol=2e-4, atol=0
    )
    reseeded = replace(batch, rows=tuple(replace(row, seed=row.seed + 9) for row in batch.rows))
    assert not losses(reseeded).allclose(together, rtol=1e-5)
    shortest = Batch.of([batch.waveforms[0, :400]], [replace(batch.rows[0], samples=400, tokens=())])
    assert losses(shortest).isfinite() and losses(Batch.of([], [])).isfinite()


@pytest.mark.parametrize("name", WRITERS)
@torch.no_grad()
def test_a_worker_gets_the_featuriser_without_the_model_and_makes_the_same_inputs(recogniser, name):
    model = ours(recogniser, name)
    pickled = pickle.dumps(model.featuriser())
    assert b"torch.nn" not in pickled
    batch = new_batch(model)
    for theirs, own in zip(batch.inputs_for(pickle.loads(pickled)), model.clips_of(batch), strict=True):
        assert theirs.prompt == own.prompt
        torch.testing.assert_close(theirs.audio, own.audio, rtol=0, atol=0)


def test_a_model_takes_the_inputs_that_its_batch_brings_and_leaves_them_unmasked(recogniser):
    model = ours(recogniser, "parakeet_ctc").train()
    batch = new_batch(model)
    expected = model.losses(batch)["ctc"].sums
    without_audio = replace(batch.with_inputs(model.featuriser()), waveforms=torch.zeros_like(batch.waveforms))
    for _ in range(2):
        assert model.losses(without_audio)["ctc"].sums.equal(expected)


@pytest.fixture(scope="session")
def reference(once, general_run, two_clips):
    settings = (f"data.valid={two_clips}", "train.max_steps=3", "checkpoint.interval=1", "tf32=false")

    def reference(name):
        return once(
            f"general-{name}", lambda folder: general_run(folder, name, *settings, "data.step_seconds=5").train()
        )

    return reference


def assert_same_run(run, unsplit):
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(unsplit.column(key), rel=1e-3)
    assert [*map(counts, run.rows("valid"))] == [*map(counts, unsplit.rows("valid"))] != []


@pytest.mark.parametrize("name", IN_RUNS)
def test_two_sharded_ranks_make_the_same_run(tmp_path, reference, name):
    run = reference(name).again(tmp_path, "fsdp=full")
    if name in WITH_A_SCALAR:
        run.attempt(processes=2).refused("scalar parameter")
    else:
        assert_same_run(run.train(processes=2), reference(name))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "engine",
    ["train.accum_grad=2", "deepspeed=zero2", "deepspeed=zero3 shard_inference=true activation_checkpointing=true"],
)
def test_the_other_engines_do_too(tmp_path, reference, name, engine):
    assert_same_run(reference(name).again(tmp_path, *engine.split()).train(processes=2), reference(name))


@pytest.mark.parametrize("name", IN_RUNS)
def test_it_resumes_bit_for_bit(tmp_path, reference, name):
    run = reference(name).again(tmp_path)
    assert run.attempt(entry=killed_in_the_third_step).status == -signal.SIGKILL
    assert run.steps()[-1] < 3
    assert_identical(run.train(), reference(name))


def killed_in_the_third_step(settings):
    from asr_train.cli.main import train_main
    from asr_train.models.families.general.adapter import Adapter

    def losses(model, batch, plain=Adapter.losses):
        return signal.raise_signal(signal.SIGKILL) if batch.step == 3 else plain(model, batch)

    Adapter.losses = losses
    train_main(settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", IN_RUNS)
def test_cuda_agrees_with_the_cpu(tmp_path, reference, name, device):
    run = reference(name).again(tmp_path, "data.num_workers=0")
    assert_used_the_device(train_on(device, run), also_the_host=True)  # the trial is on the host
    assert_similar_losses(run, reference(name))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_lora_trains_in_half_precision(tmp_path, reference, name, device):
    half = ("precision=bf16", "frozen_dtype=bf16", "model.lora.rank=2", "data.num_workers=0")
    run = reference(name).again(tmp_path, *half)
    assert_used_the_device(train_on(device, run), "bfloat16", also_the_host=True)
    assert run.column("loss")[0] == pytest.approx(reference(name).column("loss")[0], rel=0.1)
    assert not any(run.column("skipped_steps"))


def assert_stock_agrees(model, out, data, capsys, *options):
    command("export", model, out, "--format", "hf", *options).succeeded()
    expected = command("transcribe", model, data).succeeded().out
    capsys.readouterr()
    runpy.run_path(out / "transcribe.py")["main"]([data.parent / row["audio"] for row in read_rows(data)])
    assert capsys.readouterr().out == expected
    assert any(line.partition("\t")[2] for line in expected.splitlines())
    return expected


@pytest.mark.parametrize("name", IN_RUNS)
def test_stock_transformers_transcribes_with_the_export_as_we_do(tmp_path, reference, two_clips, capsys, name):
    expected = assert_stock_agrees(reference(name).folder, tmp_path / "out", two_clips, capsys)
    assert command("transcribe", tmp_path / "out", two_clips).succeeded().out == expected

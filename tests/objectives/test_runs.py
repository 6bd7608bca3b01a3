"""Distillation, DPO and GRPO through whole runs: splits, engines, resumes and refusals."""

import json
import math
import re
import runpy
import shutil

import pytest

from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import CHECKOUT, PlainRun, Run, assert_identical, command, tensors

QUIET = ("model.dropout=0", "model.specaugment.frequency_masks=0", "model.specaugment.time_width=0")

HYBRID = ("model.decoder_layers=1", "model.ctc_weight=0.5")

OBJECTIVES = {
    "distill": "objective=distill objective.teacher={teacher} objective.temperature=2",
    "dpo": "objective=dpo objective.supervised_weight=0.1",
    "grpo": "objective=grpo objective.group=3 objective.reward=cer objective.temperature=2 "
    "objective.top_p=0.95 objective.clip=0.02",
}

ENGINES = ((3, "deepspeed=zero3"), (5, "fsdp=full"), (6, "fsdp=none"))


def rewritten(manifest, path, change):
    rows = [row | {"audio": str(manifest.parent / row["audio"])} for row in read_rows(manifest)]
    return write_rows(path, [row | change(number, row) for number, row in enumerate(rows)])


def assert_alike(run, reference, rel=2e-3):
    for row, expected in zip(run.rows("train"), reference.rows("train"), strict=True):
        for key in ("loss", "grad_norm", "reward", "kl", "length", "margin", "utterances"):
            assert row.get(key, 0) == pytest.approx(expected.get(key, 0), rel=rel, abs=1e-4), (row["step"], key)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, train_set, valid_set, hybrid, objective):
    settings = OBJECTIVES[objective].format(teacher=hybrid.folder).split()
    settings += [*HYBRID, f"init_from.path={hybrid.folder}", f"data.valid={valid_set}", "train.validate_first=true"]
    unbroken = PlainRun(tmp_path / "unbroken", train_set, *settings, "train.accum_grad=auto").train("train.max_steps=6")
    run = unbroken.again(tmp_path / "run", "train.max_steps=6", "checkpoint.interval=1")
    assert run.attempt(fault="SIGKILL:4").status == -9
    assert run.steps()[-1] == 3  # between GRPO's two updates on one set of samples
    assert_identical(run.train(), unbroken)
    assert run.column("step", "valid") == [0, 6]
    assert run.weights().keys() == hybrid.weights().keys()
    if objective == "dpo":
        assert run.column("loss_dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
        assert not any(name.startswith("decoder") for name in tensors(run.checkpoint() / "optimizer"))
    if objective == "grpo":
        clipped, rewards = run.column("clipped_share"), run.column("reward")
        assert (clipped[::2], rewards[::2]) == ([0, 0, 0], rewards[1::2])
        assert max(clipped) > 0 > min(rewards)


@pytest.mark.parametrize(
    ("objective", "family"),
    [
        ("distill", "decoder"),
        pytest.param("dpo", "ctc", marks=pytest.mark.exhaustive),
        ("grpo", "ctc"),
        pytest.param("grpo", "decoder", marks=pytest.mark.exhaustive),
        ("dpo", "speech_llm"),
        pytest.param("grpo", "whisper", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_any_split_and_engine_gives_the_same_run(tmp_path, new_run, hub, train_set, hybrid, objective, family):
    if family in ("ctc", "decoder"):
        alone = PlainRun(tmp_path / "alone", train_set, *HYBRID, f"init_from.path={hybrid.folder}", "model.dropout=0")
        alone.settings += ["optim.lr=1e-4", *[f"objective.head={family}"] * (objective != "distill")]
        teacher = hybrid.folder
    else:
        alone, teacher = new_run(tmp_path / "alone", family, "model.lora.rank=2"), hub / family
    alone.settings += OBJECTIVES[objective].format(teacher=teacher).split()
    if (objective, family) == ("grpo", "whisper"):
        # Rounding changes a sample when its draw falls on the border between two tokens. This random model spreads
        # its probability over 264 of them, and a low temperature leaves only a few such borders.
        alone.settings += ["objective.temperature=0.3", "objective.reward=tests.support.rewards:mean_code_point"]
    # Three micro-batches on each rank leave some with a filler alone.
    run = alone.again(tmp_path / "run", "train.accum_grad=3", "activation_checkpointing=true")
    for steps, engine in ENGINES:
        run.train(engine, f"train.max_steps={steps}", processes=2)
    assert_alike(run, alone.train("train.max_steps=6"))
    assert max(alone.column("grad_norm")) > 0


@pytest.mark.parametrize(
    "settings", ["deepspeed=zero3 use_bf16=true", "fsdp=full use_fp16=true loss_scale.initial_power=4", "use_bf16=true"]
)
@pytest.mark.slow
def test_the_reference_computes_in_the_training_precision(tmp_path, new_run, settings):
    run = new_run(tmp_path, "speech_llm", "objective=dpo", *settings.split()).train("train.max_steps=2", processes=2)
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert run.column("margin")[1] != 0 == run.column("skipped_steps")[1]


def test_a_student_equal_to_its_teacher_has_no_divergence(tmp_path, train_set, hybrid):
    settings = ("objective=distill", f"objective.teacher={hybrid.folder}", f"init_from.path={hybrid.folder}")
    first, second = PlainRun(tmp_path, train_set, *HYBRID, *QUIET, *settings).train("train.max_steps=2").rows()
    for key in ("loss_distill_ctc", "loss_distill_attention"):
        assert abs(first[key]) < 1e-6 < second[key]


def test_a_teacher_labels_audio_once(tmp_path, trained):
    spoken = tone_corpus(tmp_path / "data", 40, seed=5)
    data = rewritten(spoken, tmp_path / "some.jsonl", lambda number, row: {"text": None} if number else {})
    heard = [json.loads(line) for line in command("transcribe", trained.folder, spoken, "--json").out.splitlines()]
    least = sorted(each["confidence"] for each in heard)[4] - 1e-4
    teacher = shutil.copytree(trained.folder / "final", tmp_path / "teacher")
    settings = ("objective=distill", f"objective.teacher={teacher}", f"objective.min_confidence={least}")
    run = PlainRun(tmp_path / "run", data, *settings, "model.subsampling=2", "objective.weight=0.9", "optim.lr=0.01")
    run.train("train.max_steps=2", "fsdp=full", processes=2)
    assert "39 teacher's transcripts to make" in run.last.err
    assert "frame rates" in run.last.err

    (manifest,) = run.folder.glob("model_labelled/*.all.manifest.jsonl")
    labelled = {
        row["id"].removesuffix("#teacher"): row["text"] for row in read_rows(manifest) if "model_labelled" in row
    }
    assert labelled == {each["id"]: each["text"] for each in heard if each["confidence"] > least}
    assert len(read_rows(manifest)) == len(labelled) + 1
    assert (
        sum("min_confidence" in row["reason"] for row in read_rows(run.folder / "skipped.jsonl"))
        == 40 - len(labelled)
        > 0
    )
    assert command("list", manifest).succeeded().out.count('"model_labelled": true') == len(labelled)

    other = run.again(tmp_path / "other")
    assert other.train("train.max_steps=1").last.err.count(": 0 teacher's transcripts to make") == 2
    assert other.column("audio_seconds") == run.column("audio_seconds")[:1]

    moved = teacher.rename(tmp_path / "moved")
    run.train("train.max_steps=3", f"objective.teacher={moved}", f"data.cache_dir={tmp_path}/cold")
    assert run.last.err.count(": 0 teacher's transcripts to make") == 2
    run.attempt(f"objective.teacher={other.folder}", "objective.trust_code=true").refused("objective.teacher")


def test_a_resumed_run_finds_its_transcripts_whatever_their_files_are_called(tmp_path, trained):
    """The two corpora have the same IDs, so only the checkpoint's fingerprint tells their transcripts apart."""
    manifests = []
    for seed in (5, 6):
        spoken = tone_corpus(tmp_path / str(seed), 4, seed=seed)
        path = tmp_path / f"bare-{seed}.jsonl"
        manifests.append(rewritten(spoken, path, lambda number, row: {"id": str(number), "text": None}))
    settings = (
        "objective=distill",
        f"objective.teacher={trained.folder}",
        "train.max_steps=3",
        "checkpoint.interval=1",
    )
    unbroken = Run(tmp_path / "unbroken", f"[{manifests[0]},{manifests[1]}]", *settings).train()
    stores = sorted(unbroken.folder.glob("model_labelled/" + "?" * 16 + ".jsonl"))
    for store, name in zip(stores, "ba", strict=True):
        store.rename(store.with_stem(name))
    fork = unbroken.again(tmp_path / "fork", f"data.cache_dir={tmp_path}/cold")
    fork.train(f"resume={unbroken.checkpoint(1)}")
    assert re.findall(r"(\d+) teacher's transcripts? to make", fork.last.err) == ["0"] * 4
    assert fork.rows() == unbroken.rows()[1:]
    assert (fork.folder / "model_labelled/a.jsonl").exists()


def test_whisper_teaches_a_conformer_and_an_interrupted_labelling_goes_on(tmp_path, hub, train_set):
    data = rewritten(train_set, tmp_path / "none.jsonl", lambda number, row: {"text": None})
    settings = (
        "objective=distill",
        f"objective.teacher={hub}/whisper",
        "objective.language=de",
        "data.max_skipped_share=0.9",
        "train.max_steps=2",
    )
    unbroken = PlainRun(
        tmp_path / "unbroken", data, *settings, "model.subsampling=2", f"data.cache_dir={tmp_path}/cache"
    ).train()
    assert unbroken.column("loss_ctc") == [0, 0]
    (store,) = tmp_path.glob("cache/transcripts-*.jsonl")
    store.write_bytes(b"".join(store.read_bytes().splitlines(keepends=True)[:11])[:-9])
    run = unbroken.again(tmp_path / "run").train()
    assert "14 teacher's transcripts to make, 10 to reuse" in run.last.err
    assert len(read_rows(store)) == 24
    assert_identical(run, unbroken)


def test_a_folder_of_audio_beside_labelled_data_is_distilled_from_logits(tmp_path, train_set, trained):
    tone_corpus(tmp_path / "audio", 8, seed=7, name="bare").unlink()
    settings = ("objective=distill", f"objective.teacher={trained.folder}", f"tokenizer.path={trained.folder}")
    run = PlainRun(tmp_path / "run", f"[{train_set},{tmp_path}/audio]", *settings, "data.valid_share=0.2")
    assert "audio: 8 teacher's transcripts to make" in run.train("train.max_epoch=1").last.err
    assert run.column("set", "valid") == ["train"]
    assert sum(run.column("utterances")) + run.column("utterances", "valid")[0] == 32
    assert min(run.column("loss_distill_ctc")) > 0


def test_pairs_from_a_manifest_are_learnt_and_survive_packing(tmp_path, train_set, trained):
    data = rewritten(train_set, tmp_path / "pairs.jsonl", lambda number, row: {"rejected": row["text"][1:] or "ab"})
    command("pack", data, tmp_path / "packed").succeeded()
    shard = [json.loads(line) for line in command("list", tmp_path / "packed/shard-000000.tar").out.splitlines()]
    assert {row["id"]: row["rejected"] for row in shard} == {
        row["id"]: row["rejected"].strip() for row in read_rows(data)
    }
    settings = ("objective=dpo", "objective.pairs=manifest", f"init_from.path={trained.folder}", "optim.lr=1e-3")
    run = PlainRun(tmp_path / "run", tmp_path / "packed", *settings, f"objective.reference={trained.folder}")
    losses = run.train("train.max_steps=14", "fsdp=full", processes=2).column("loss")
    assert max(losses[-4:]) < losses[0] == pytest.approx(math.log(2), abs=1e-5)

    faults = {
        0: {"rejected": None},
        1: {"rejected": "xyz"},
        2: {"rejected": "ab" * 99},
        3: {"rejected": "a", "text": "a"},
    }
    bad = rewritten(data, tmp_path / "bad.jsonl", lambda number, row: faults.get(number, {}))
    refused = PlainRun(tmp_path / "bad", bad, *settings).attempt()
    refused.refused("missing in 1 (train0-0-000)", "outside the vocabulary", "too long", "the same as")


def shorter_is_better(hypothesis, reference):
    return -len(hypothesis)


def test_grpo_follows_a_reward_of_ones_own(tmp_path, train_set, valid_set, trained):
    start = shutil.copytree(trained.folder / "final", tmp_path / "start")
    settings = (
        "objective=grpo",
        "objective.reward=tests.objectives.test_runs:shorter_is_better",
        f"init_from.path={start}",
    )
    run = PlainRun(tmp_path / "run", train_set, *settings, f"data.valid={valid_set}", "train.validate_first=true")
    rewards = run.train("train.max_steps=40", "objective.temperature=2", "train.report=true").column("reward", "valid")
    assert rewards[-1] > rewards[0] + 1
    assert "Validation reward" in (run.folder / "report.html").read_text()
    shutil.rmtree(start)
    run.settings.append("train.max_steps=41")
    run.attempt("objective.temperature=2").refused("The reference is the starting weights")
    shutil.copytree(run.folder / "final", start)
    run.attempt("objective.temperature=2", "model.family=tests.support.faulty:Faulty").refused(
        "not the ones that the run began with", "init_from.path=PATH"
    )


def test_the_example_reward_weighs_domain_terms():
    reward = runpy.run_path(str(CHECKOUT / "egs/an4_grpo/domain_terms.py"))["reward"]
    assert [reward(each, "ERASE A") for each in ("ERASE A", "ERASE B", "E A", "ERASE STOP")] == [0, -0.5, -2, -2]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("objective=distill", "needs a teacher"),
        ("objective=distill objective.teacher={hub}/none", "objective.teacher"),
        ("objective.teacher={hub}/whisper", "belongs to distill"),
        ("objective=distill objective.teacher={hub}/whisper objective.targets=logits", "vocabularies differ"),
        ("objective=distill objective.teacher={hub}/whisper objective.temperature=2", "acts on logits"),
        ("objective=distill objective.teacher={hub}/whisper objective.min_confidence=1", "highest confidence"),
        ("objective=distill objective.teacher={hub}/wav2vec2 objective.language=en", "takes no language"),
        ("objective=dpo objective.head=decoder", "no such head"),
        ("objective=dpo objective.reference={hub}/whisper", "another tokenizer"),
        ("objective=dpo objective.ipo=true objective.label_smoothing=0.1", "Keep one"),
        ("objective=grpo model.family=tests.support.faulty:LossAlone", "must score transcripts"),
        ("objective=grpo objective.group=1", "from 2"),
        ("objective=grpo objective.reward=json:dumps", "must return a number"),
        ("objective=grpo objective.reward=operator:add", "must return a finite number"),
        ("objective=grpo objective.reward=nowhere:reward", "No module named"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, train_set, hub, settings, words):
    PlainRun(tmp_path, train_set, *settings.format(hub=hub).split()).attempt().refused(words)
    assert not (tmp_path / "metrics.jsonl").exists()

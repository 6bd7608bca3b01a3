"""The config files say what runs, and a setting changes only itself."""

import json
import re
from dataclasses import asdict

import pytest
import yaml

from asr_train.config.compose import SHIPPED
from asr_train.config.job import Command, training_job
from asr_train.config.model_choice import compose_with_model
from asr_train.config.settings import as_settings, nested
from asr_train.config.stored import write_run_files
from asr_train.core.schema import flatten
from asr_train.models.store.metadata import read_metadata
from tests.config.test_stored_settings import edit, resolved
from tests.support.harness import command, compose_config

FROM_SCRATCH = ("muon", 8e-3, 0.1, "linear")
FINE_TUNING = ("adamw", 1e-3, 0.01, "inverse_sqrt")


def updates(settings):
    return tuple(settings[key] for key in ("optim.name", "optim.lr", "optim.weight_decay", "schedule.name"))


def new_run(*arguments):
    return resolved("train", *arguments, "resume=never")


def model_of(settings):
    return {key: value for key, value in settings.items() if key.startswith("model.")}


def own_experiment(folder, text):
    (folder / "exp").mkdir(exist_ok=True)
    (folder / "exp/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return "--config-dir", folder, "+exp=mine"


def derived_from(key):
    """The keys that a shipped file shows as derived from this one, also by way of others."""
    expressions = []
    for file in SHIPPED.rglob("*.yaml"):
        expressions += flatten(yaml.safe_load(file.read_text())).items()
    found = {name for name, text in expressions if re.search(rf"\$.*[{{:]{re.escape(key)}[,}}]", str(text))}
    return found.union(*map(derived_from, found))


# The values at which a hidden rule is most likely.
OTHER_VALUES = {
    "optim.name": ["muon", "adamw"],
    "schedule.name": ["cosine"],
    "decoding.method": ["ctc_greedy", "ctc_beam", "rescoring"],
    "objective.name": ["dpo", "grpo", "distill"],
    "model.heads": [6],
    "model.ctc_weight": [1],
    "model.transducer.width": [0, 64],
    "model.freeze": ["[encoder]"],
    "model.pretrained": ["./elsewhere"],
}


def other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if key == "model.family":  # another family has other keys
        return [value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value + 1]
    return [3]


@pytest.mark.parametrize(
    "arguments",
    ["", "model=conformer_small objective=distill", "model=whisper", "model=pretrained model.pretrained=./absent"],
)
def test_a_setting_moves_no_other_unless_a_file_shows_it_as_derived(arguments):
    def composed(*more):
        return compose_with_model([*arguments.split(), *more], None, None, trust_code=False).values

    before = composed()
    every_setting = as_settings(asdict(compose_config(arguments.split())))
    assert len(every_setting) > 100
    moved_others = set()
    for key, value in every_setting.items():
        for other in other_values(key, value):
            after = composed(f"{key}={other}")
            moved = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)} - {key}
            assert moved <= derived_from(key), f"{key}={other}"
            moved_others |= moved
    assert ("optim.lr" in moved_others) == ("pretrained" not in arguments and "whisper" not in arguments)


def test_a_new_run_has_the_composed_values_and_otherwise_the_schemas():
    composed = compose_with_model([], None, None, trust_code=False).values
    settings = as_settings(asdict(compose_config([])))
    assert {key: settings[key] for key in composed} == composed | {"resume": "never"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", FROM_SCRATCH),
        ("model=conformer", ("muon", 7e-3, 0.1, "linear")),
        ("model=conformer_medium", ("muon", 4e-3, 0.1, "linear")),
        ("model.width=512", ("muon", 2e-3, 0.1, "linear")),
        ("model.freeze=[encoder]", FROM_SCRATCH),
        ("optim.lr=1e-3 optim.weight_decay=0.01", ("muon", 1e-3, 0.01, "linear")),
        ("optim=adamw", ("adamw", 1e-3, 0.01, "linear")),
        ("optim.name=adamw schedule=cosine", ("adamw", 1e-3, 0.01, "cosine")),
        ("init_from.path=absent.safetensors", FINE_TUNING),
        ("model=wav2vec2", ("adamw", "auto", 0.01, "linear")),
        ("model.family=wav2vec2", ("adamw", "auto", 0.01, "linear")),
        ("model=whisper optim=muon", ("muon", "auto", 0.01, "linear")),
        ("model.family=egs.custom_model.conv_ctc:ConvCtc", FINE_TUNING),
    ],
)
def test_the_optimizer_and_the_schedule_of_a_new_run(arguments, expected):
    assert updates(new_run(*arguments.split())) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [{override /optim: adamw}]", ("adamw", 1e-3, 0.01, "linear")),
        ("optim: {lr: 0.001}\nschedule: {name: inverse_sqrt}", ("muon", 1e-3, 0.1, "inverse_sqrt")),
        ("model: {family: 'egs.custom_model.conv_ctc:ConvCtc'}", FINE_TUNING),
    ],
)
def test_an_experiment_of_ones_own_stands(tmp_path, text, expected):
    assert updates(new_run(*own_experiment(tmp_path, text))) == expected


def test_the_default_is_the_small_transducer_with_a_beam():
    found = new_run()
    assert found == new_run("model=transducer_small")
    assert (found["model.transducer.width"], found["model.features"]) == (192, "sherpa")
    assert found["decoding.method"] == "transducer_beam"


def test_the_warm_up_is_that_of_a_deepspeed_json_unless_it_is_set(tmp_path):
    path = tmp_path / "zero.json"
    path.write_text(json.dumps({"scheduler": {"params": {"warmup_num_steps": 7}}}))
    assert new_run(f"deepspeed.config={path}")["schedule.warmup_steps"] == 7
    assert new_run(f"deepspeed.config={path}", "schedule.warmup_steps=9")["schedule.warmup_steps"] == 9


@pytest.mark.parametrize(
    ("idle", "needed"),
    [
        ("data.augment.noise_probability=1", "data.augment.noise_dir=noise"),
        ("data.augment.reverb_probability=1", "data.augment.reverb_dir=rooms"),
        ("train.tracker_project=mine", "train.trackers=[mlflow]"),
        ("checkpoint.final=best", "data.valid_share=0.1"),
        ("checkpoint.metric=loss", "data.valid=dev.jsonl"),
        ("checkpoint.avg_nbest_model=2", "data.valid=dev.jsonl"),
        ("train.validate_interval=5", "data.valid=dev.jsonl"),
        ("data.max_valid_hours=1", "data.valid=dev.jsonl"),
        ("data.temperature=2", "data.train=[a.jsonl,b.jsonl]"),
        ("tokenizer.grow=false", "init_from.path=absent"),
        ("decoding.hotword_weight=2", "decoding.hotwords=[ab]"),
        ("decoding.endpoint_ms=500", "model.streaming=true"),
        ("decoding.lm_weight=1", "decoding.lm=words.arpa"),
        ("decoding.length_penalty=2", "decoding.method=attention_beam"),
        ("model.label_smoothing=0", "model.decoder_layers=1"),
        ("model.balance_weight=1", "model.experts=2"),
    ],
)
def test_a_setting_that_does_not_apply_is_an_error(tmp_path, idle, needed):
    key, _, value = idle.partition("=")
    words = f"{key} has no effect without", needed.partition("=")[0]
    command("train", idle, "--cfg", "job").refused(*words)
    in_a_file = yaml.safe_dump(nested({key: yaml.safe_load(value)}))
    command("train", *own_experiment(tmp_path, in_a_file), "--cfg", "job").refused(*words)
    assert new_run(idle, needed)[key] == yaml.safe_load(value)


@pytest.mark.parametrize(
    ("others", "idle"),
    [
        ("model=whisper model.timestamp_share=0", "model.split_seconds=9"),
        ("model=whisper model.task=translate", "model.split_seconds=9"),
        ("objective=dpo", "objective.trust_code=true"),
        ("decoding.method=greedy decoding.hotwords=[ab] model=whisper", "decoding.hotword_weight=2"),
    ],
)
def test_a_setting_that_does_not_apply_to_a_family_or_objective_is_an_error(others, idle):
    command("train", *others.split(), idle, "--cfg", "job").refused(f"{idle.partition('=')[0]} has no effect without")


class Runs:
    """Runs of one step, beside a default one."""

    def __init__(self, folder, train_set, valid_set):
        self.folder = folder
        self.default = folder / "default"
        self.data = f"data.train={train_set}", f"data.valid={valid_set}", "train.max_steps=1", "data.step_seconds=4"
        self.data += "train.report=false", "train.tensorboard=false", "train.estimate_time=false"
        self.log("default", "model.layers=1", "model.freeze=[encoder.subsampling]")

    def log(self, name, *arguments):
        return command("train", *self.data, *arguments, f"output_dir={self.folder / name}").succeeded().err

    def heads(self, name, *arguments):
        self.log(name, *arguments)
        stored = read_metadata(self.folder / name / "final")
        return stored.model["transducer"]["width"], stored.decoding["method"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_set, two_clips):
    return Runs(tmp_path_factory.mktemp("runs"), train_set, two_clips)


def test_a_run_takes_its_sources_model_but_not_what_that_froze(runs):
    source = resolved("resume", runs.default)
    assert (source["model.transducer.width"], source["decoding.method"]) == (192, "transducer_beam")
    found = new_run(f"init_from.path={runs.default}", "model.dropout=0.2")
    assert model_of(found) == model_of(source) | {"model.dropout": 0.2, "model.freeze": []}
    assert updates(found) == FINE_TUNING
    assert runs.heads("tuned", f"init_from.path={runs.default}") == (192, "transducer_beam")
    assert runs.heads("grpo", f"init_from.path={runs.default}", "objective=grpo") == (192, "ctc_greedy")


def test_a_model_that_is_chosen_stands_beside_a_source(tmp_path, runs):
    own = own_experiment(tmp_path, "defaults: [{override /model: conformer_tiny}]")
    for arguments in (own, ["model=conformer_tiny"], ["+exp=tiny"]):
        assert new_run(*arguments, f"init_from.path={runs.default}")["model.width"] == 64
    own = own_experiment(tmp_path, "model: {dropout: 0.3}")
    found = new_run(*own, f"init_from.path={runs.default}")
    assert (found["model.layers"], found["model.dropout"]) == (1, 0.3)


def stored_model(folder, model):
    (folder / "model.json").write_text(json.dumps({"format_version": 1, "model": model}))
    return f"init_from.path={folder}"


def test_a_source_of_another_family_brings_that_familys_rate_and_its_text_stays_text(tmp_path):
    source = stored_model(tmp_path, {"family": "whisper", "pretrained": "a\\${oc.env:HOME}/${seed}", "language": "de"})
    found = new_run(source)
    assert (found["model.pretrained"], found["model.language"]) == ("a\\${oc.env:HOME}/${seed}", "de")
    assert (found["optim.lr"], found["train.default_epochs"], found["decoding.method"]) == ("auto", "auto", "greedy")


def test_a_sources_own_class_is_imported_only_if_trusted(tmp_path, monkeypatch):
    (tmp_path / "source_trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    command("train", stored_model(tmp_path, {"family": "source_trap:Model"}), "--cfg", "job").refused("--trust-code")
    assert not (tmp_path / "ran").exists()
    own = "egs.custom_model.conv_ctc:ConvCtc"
    for permission in ("--trust-code", f"model.family={own}"):
        assert new_run(permission, stored_model(tmp_path, {"family": own, "width": 7}))["model.width"] == 7


def test_a_copied_config_changes_its_method_only_with_its_model(runs):
    copied = "--from-config", runs.default / "config.yaml"
    assert new_run(*copied, "objective=grpo")["decoding.method"] == "transducer_beam"
    assert new_run(*copied, "model=conformer_small")["decoding.method"] == "greedy"
    assert updates(new_run(*copied, "model=whisper")) == ("adamw", "auto", 0.1, "linear")


def test_a_run_that_decodes_with_a_head_that_it_freezes_is_warned(runs):
    grpo = f"init_from.path={runs.default}", "objective=grpo"
    assert "Set decoding.method=ctc_greedy" in runs.log("stale", *grpo, "decoding.method=greedy")


def test_a_ctc_model_has_the_features_of_its_source_or_teacher(runs):
    part = f"init_from.path={runs.default}", "model=conformer_small", "model.layers=1"
    assert "only some output layers" not in runs.log("ctc_part", *part, "init_from.excludes=[transducer]")
    assert read_metadata(runs.folder / "ctc_part/final").model["features"] == "sherpa"
    assert new_run("model=conformer_small")["model.features"] == "kaldi"
    teacher = "objective=distill", f"objective.teacher={runs.default}", f"tokenizer.path={runs.default}"
    assert "logits for: ctc" in runs.log("student", "model=conformer_small", *teacher, "objective.targets=logits")
    assert "logits for: ctc" in runs.log("default_student", *teacher)


def test_the_advice_for_a_new_vocabulary_works(runs):
    start = f"init_from.path={runs.default}"
    warned = runs.log("half", start, "text.case=upper", "init_from.excludes=[ctc]")
    other_tokenizer = "tokenizer.kind=bpe", "tokenizer.vocab_size=20", "tokenizer.grow=false"
    other = command("train", *runs.data, start, *other_tokenizer, f"output_dir={runs.folder}/other")
    (advice,) = {*re.findall(r"init_from.excludes=\[.*?]", warned + other.refused("another tokenizer").err)}
    anew = runs.log("anew", start, "text.case=upper", advice)
    assert "The tokenizer is that of" in warned
    assert "The tokenizer is that of" not in anew


@pytest.mark.parametrize("arguments", ["+exp=commonvoice model=whisper", "+exp=aishell model=wav2vec2"])
def test_a_shipped_experiment_takes_another_family(arguments):
    found = new_run(*arguments.split())
    assert "model.deep_subsampling" not in found
    assert found["optim.name"] == "adamw"


def test_an_experiment_that_shapes_a_conformer_is_named_when_another_family_is_chosen(tmp_path):
    own = own_experiment(tmp_path, "defaults: [an4]")
    for arguments, name in [(["+exp=librispeech_3h"], "+exp=librispeech_3h"), (own, "+exp=an4")]:
        for choice in ("model=whisper", "model.family=wav2vec2"):
            command("train", *arguments, choice, "--cfg", "job").refused(f"{name} is for another kind of model")
    command("train", "model=whisper", "model.layers=2", "--cfg", "job").refused("Unknown key 'model.layers'")


def test_a_file_that_shapes_a_conformer_is_named_when_a_class_of_ones_own_is_chosen(tmp_path):
    own_class = "model.family=egs.custom_model.conv_ctc:ConvCtc"
    own = own_experiment(tmp_path, "defaults: [{override /model: conformer_tiny}]")
    for arguments in (["+exp=tiny"], ["model=conformer_tiny"], own):
        command("train", *arguments, own_class, "--cfg", "job").refused(f"Leave out {arguments[-1]}")
    misspelt = own_experiment(tmp_path, "model: {widht: 8}")
    command("train", *misspelt, own_class, "--cfg", "job").refused("Did you mean 'model.width'")


def first_release_run(folder):
    """The config.yaml of a run from before deep subsampling and command.json."""
    plain = "model=conformer", "optim=adamw", "schedule=inverse_sqrt", "train.max_epoch=5"
    path = folder / "config.yaml"
    path.write_text(command("train", *plain, "--cfg", "job").out)
    edit(path, lambda values: values["model"].pop("deep_subsampling"))
    return resolved("resume", folder)


def test_a_run_without_command_json_resumes_as_it_was_by_any_command_that_began_it(tmp_path):
    stored = first_release_run(tmp_path)
    assert (updates(stored), stored["model.width"], stored["model.deep_subsampling"]) == (FINE_TUNING, 144, False)
    own = own_experiment(tmp_path, "defaults: [librispeech_5]")
    for arguments in (["model=conformer_small"], ["+exp=librispeech_5"], own):
        assert resolved("resume", tmp_path, *arguments) == stored
    assert resolved("resume", tmp_path, "model=conformer_large")["model.width"] == 512


def test_a_run_that_began_with_a_renamed_option_goes_on_under_todays_name(tmp_path):
    stored = first_release_run(tmp_path)
    (tmp_path / "command.json").write_text(json.dumps({"bundles": {"model=conformer_small_v2": {}}}))
    assert resolved("resume", tmp_path, "model=conformer_small") == stored
    assert resolved("resume", tmp_path, "+exp=librispeech_5")["train.max_epoch"] == 10


@pytest.mark.parametrize("base", [None, "+exp=librispeech_5"])
def test_a_run_follows_ones_own_file_but_not_a_change_to_the_experiment_that_it_builds_on(tmp_path, base):
    stored = first_release_run(tmp_path)
    record = {"bundles": {"+exp=mine": {"train.max_epoch": 5}}, "base": base}
    (tmp_path / "command.json").write_text(json.dumps(record))

    def resumed(text):
        return resolved("resume", tmp_path, *own_experiment(tmp_path, text))

    assert resumed("defaults: [librispeech_5]") == stored
    assert resumed("defaults: [librispeech_5]\ntrain: {max_epoch: 10}") == stored | {"train.max_epoch": 10}
    assert resumed("defaults: [librispeech_5, {override /schedule: cosine}]") == stored | {"schedule.name": "cosine"}


def test_a_run_follows_ones_own_file_to_another_shipped_experiment(tmp_path):
    first = own_experiment(tmp_path, "defaults: [librispeech_5]")
    job = training_job(Command(["+exp=mine", f"output_dir={tmp_path}", "optim.lr=0.002"], config_dir=str(tmp_path)))
    write_run_files(tmp_path, job.config, job.record)
    assert resolved("resume", tmp_path, *first)["optim.lr"] == 2e-3
    assert resolved("resume", tmp_path, *own_experiment(tmp_path, "defaults: [tiny]"))["optim.lr"] == 3e-3


@pytest.mark.parametrize(
    ("began", "model"),
    [
        ("seed=0", "model=transducer_small"),
        ("model=transducer_tiny", "model=conformer_tiny model.transducer.width=64 model.ctc_weight=0.2"),
        ("+exp=an4", "+exp=an4 model=conformer"),
    ],
)
def test_a_run_resumes_under_another_name_for_its_model(tmp_path, began, model):
    job = training_job(Command([began, f"output_dir={tmp_path}"]))
    write_run_files(tmp_path, job.config, job.record)
    assert resolved("resume", tmp_path, *model.split()) == resolved("resume", tmp_path)


def test_a_whisper_without_command_json_keeps_its_settings_under_an_experiment_or_ones_own_model_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(command("train", "+exp=an4_whisper", "--cfg", "job").out)
    edit(path, lambda values: (values["model"].pop("join_share"), values["train"].pop("default_epochs")))
    stored = resolved("resume", tmp_path)
    assert (stored["model.join_share"], stored["train.default_epochs"]) == (0, 50)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("family: whisper\npretrained: openai/whisper-tiny\nlanguage: en")
    for arguments in (["+exp=an4_whisper"], ["--config-dir", tmp_path, "model=mine"]):
        assert resolved("resume", tmp_path, *arguments) == stored

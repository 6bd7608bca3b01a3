"""What migrations.py makes of the releases' files, beyond what resuming them shows."""

import json

import pytest
import yaml

from asr_train import migrations
from asr_train.core.seeds import derive_seed
from asr_train.models.store.metadata import read_metadata
from asr_train.text.loading import load_tokenizer
from tests.releases import archive


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each release's folder of runs."""
    return {each: archive.unpack(each, tmp_path_factory.mktemp(each)) / "exp" for each in archive.RELEASES}


@pytest.mark.parametrize(
    ("pattern", "migrate"), [("config.yaml", migrations.run_config), ("model.json", migrations.model_metadata)]
)
def test_todays_form_stays_as_it_is(runs, pattern, migrate):
    files = [file for folder in runs.values() for file in folder.glob(f"*/**/{pattern}")]
    assert len(files) > 40
    for file in files:
        load = yaml.safe_load if file.suffix == ".yaml" else json.loads
        migrated = migrate(load(file.read_text()))
        assert migrate(json.loads(json.dumps(migrated))) == migrated, file


def test_what_a_run_found_out_becomes_state(runs):
    grown = read_metadata(runs["76b645f"] / "pretrained_tdt_grown/final")
    assert grown.format_version == 2
    assert grown.state["new_rows"] is True
    assert not {"new_rows", "unused_weights", "clip_by_clip"} & set(grown.model)
    whisper = read_metadata(runs["76b645f"] / "whisper_windows/final")
    assert whisper.state["allowed_tokens"]
    assert "allowed_tokens" not in whisper.model


@pytest.mark.parametrize(("case", "features"), [("default", "sherpa"), ("ctc", "kaldi")])
def test_automatic_features_get_their_name(runs, case, features):
    assert read_metadata(runs["76b645f"] / case / "final").model["features"] == features


@pytest.mark.parametrize(
    ("stored", "masks_in_ten_seconds"), [({}, 10), ({"mask_frame_rate": None}, 20), ({"mask_frame_rate": 25.0}, 40)]
)
def test_wav2vec2_keeps_its_number_of_time_masks(stored, masks_in_ten_seconds):
    """Ten seconds are 500 frames. The releases divided those by their rate, which for the first was 100."""
    model = {"family": "wav2vec2", "thaw_step": 5, "specaugment": {"time_masks_per_second": 2.0}} | stored
    migrated = migrations.checkpoint_identity({"model": model})["model"]
    assert migrated == {"family": "wav2vec2", "specaugment": {"time_masks_per_second": masks_in_ten_seconds / 10}}


def test_only_a_run_that_has_not_reached_its_thaw_step_is_warned():
    identity = {"model": {"family": "wav2vec2", "thaw_step": 5}}
    assert "trained from step 5 on" in migrations.resume_warning(identity, 4)
    assert migrations.resume_warning(identity, 5) is None
    assert migrations.resume_warning(migrations.checkpoint_identity(identity), 4) is None


@pytest.mark.parametrize(
    ("case", "class_name"), [("whisper", "PretrainedTokenizer"), ("pretrained_tdt_grown", "RecogniserTokenizer")]
)
def test_a_tokenizer_has_the_fingerprint_that_the_release_gave_it(runs, case, class_name):
    tokenizer = load_tokenizer(runs["76b645f"] / case / "final")
    tokens = tokenizer.inner.convert_ids_to_tokens(range(len(tokenizer)))
    names = [token.replace("Ġ", " ").replace("▁", " ") for token in tokens]
    assert tokenizer.fingerprint == derive_seed(class_name, json.dumps(names))


@pytest.mark.parametrize(("case", "detector"), [("whisper", None), ("ctc", False)])
def test_a_whisper_is_for_speech_wherever_its_start_lay(runs, case, detector):
    assert read_metadata(runs["76b645f"] / case / "final").decoding.get("speech_detector") is detector

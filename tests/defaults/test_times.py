"""Times are the container's, a word ends with its speech, and no text is lost to channels, scale, loops or limits."""

import io
import json
import shutil
import sys
import unicodedata

import jiwer
import numpy as np
import pysubs2
import pytest
import soundfile
import soxr
import torch
import transformers

from asr_train import api
from tests.support.containers import write_container
from tests.support.corpora import pause, speak
from tests.support.harness import command


def heard(model, path, *options):
    return json.loads(command("transcribe", model, path, "--json", *options).succeeded().out)


def cues(model, path):
    printed = command("transcribe", model, path, "--output-format", "srt").succeeded().out
    return pysubs2.SSAFile.from_string(printed, "srt")


def respelt(run, folder, letters):
    """The run's model, which writes other characters for these letters' tones."""
    shutil.copytree(run.folder / "final", folder)
    (path,) = folder.rglob("characters.json")
    path.write_text(json.dumps([letters.get(each, each) for each in json.loads(path.read_text())]))
    return folder


def test_an_mp4_whose_audio_starts_late(tmp_path, knows_pauses):
    path = write_container(tmp_path / "a.mp4", [speak("cab da")], "aac", video_from=0, restamp=lambda time: time + 4)
    assert heard(knows_pauses.folder, path)["words"][0]["start"] == pytest.approx(4.1, abs=0.2)


def test_a_webm_with_a_gap(tmp_path, knows_pauses):
    audio = np.concatenate([speak("cab "), pause(1), speak("bad")])
    path = write_container(tmp_path / "a.webm", [audio], "libopus", restamp=lambda time: time + 10 * (time > 1.1))
    assert heard(knows_pauses.folder, path)["words"][-1]["end"] == pytest.approx(12.15, abs=0.2)


def test_subtitles_of_a_late_track_select_their_own_speech(tmp_path, knows_pauses):
    audio = np.concatenate([speak("cab"), pause(4), speak("bad"), pause(4)])
    write_container(tmp_path / "a.mp4", [audio], "aac", video_from=0, restamp=lambda time: time + 4)
    (tmp_path / "a.srt").write_text("1\n00:00:04,000 --> 00:00:04,520\ncab\n\n2\n00:00:08,520 --> 00:00:09,040\nbad\n")
    assert json.loads(command("evaluate", knows_pauses.folder, tmp_path, "--json").succeeded().out)["wer"] == 0


def test_an_mkv_s_default_track(tmp_path, knows_pauses):
    path = write_container(tmp_path / "a.mkv", [speak("cab"), speak("bad")], "flac", default=1)
    assert heard(knows_pauses.folder, path)["text"] == "bad"


def test_a_late_full_stop_does_not_stretch_its_word(tmp_path, knows_pauses):
    soundfile.write(tmp_path / "a.wav", np.concatenate([speak("cab"), pause(1.4), speak("d")]), 16000)
    transcript = heard(respelt(knows_pauses, tmp_path / "model", {"d": ".", " ": ""}), tmp_path / "a.wav")
    assert transcript["text"] == "cab."
    assert transcript["words"][-1]["end"] == transcript["segments"][-1]["end"] == pytest.approx(0.47, abs=0.15)


def test_an_early_bracket_does_not_stretch_its_word(tmp_path, knows_pauses):
    soundfile.write(tmp_path / "a.wav", np.concatenate([speak("d"), pause(1.4), speak("cab")]), 16000)
    transcript = heard(respelt(knows_pauses, tmp_path / "model", {"d": "(", " ": ""}), tmp_path / "a.wav")
    assert transcript["text"] == "(cab"
    assert transcript["words"][0]["start"] == pytest.approx(1.7, abs=0.15)


def test_a_thai_sentence_is_cut_into_cues(tmp_path, knows_pauses):
    soundfile.write(tmp_path / "a.wav", speak("abcdbc" * 12), 16000)
    model = respelt(knows_pauses, tmp_path / "model", {"a": "ม", "b": "า", "c": "ก", "d": "ร", " ": ""})
    found = cues(model, tmp_path / "a.wav")
    lines = [line for cue in found for line in cue.plaintext.split("\n")]
    assert "".join(lines) == heard(model, tmp_path / "a.wav")["text"]
    assert max(map(len, lines)) <= 42 < sum(map(len, lines))
    assert all(cue.duration <= 7300 for cue in found)
    assert found[1].start == pytest.approx(50 + 140 * len(found[0].plaintext.replace("\n", "")), abs=450)


def test_stereo_in_opposite_phase(tmp_path, knows_pauses):
    stereo = np.stack([speak("cab da"), -speak("cab da")], 1)
    soundfile.write(tmp_path / "a.wav", stereo, 16000)
    model = api.load(knows_pauses.folder)
    assert model.transcribe(tmp_path / "a.wav") == "cab da"
    assert model.transcribe(stereo) == "cab da"


def test_samples_at_the_scale_of_integers_are_refused(knows_pauses):
    with pytest.raises(api.UserError, match="32768"):
        api.load(knows_pauses.folder).transcribe(speak("cab da") * 32767)


def test_other_arrays_are_read_or_refused_with_the_remedy(knows_pauses):
    model = api.load(knows_pauses.folder)
    voice = speak("cab da")
    for samples in (voice[None], voice[:, None], torch.from_numpy(voice).requires_grad_(), voice.astype(np.float16)):
        assert model.transcribe(samples) == "cab da"
    refused = {"32768": (voice * 32767).astype(np.int16), "NaN": voice * np.nan, "samples.T": np.stack([voice] * 2)}
    for remedy, samples in refused.items():
        with pytest.raises(api.UserError, match=remedy):
            model.transcribe(samples)


def test_an_mp3_without_a_tag_on_standard_input_is_refused(tmp_path, streaming, monkeypatch):
    soundfile.write(tmp_path / "a.mp3", speak("cab da " * 4), 16000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "a.mp3").read_bytes())))
    assert not command("transcribe", streaming.folder, "-").refused("MP3", "ffmpeg -i").out


def whisper_tiny():
    return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def saved(folder, network, added=()):
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    processor.tokenizer.add_tokens(list(added))
    processor.save_pretrained(folder)
    network.save_pretrained(folder)
    return folder


def read_aloud(real_data, path, sentences):
    """Writes so many sentences of a book into one recording, and returns their text."""
    transcript = next(real_data.glob("librispeech/**/7367-86737.trans.txt"))
    said = dict(line.split(" ", 1) for line in transcript.read_text().splitlines()[:sentences])
    soundfile.write(path, np.concatenate([soundfile.read(transcript.parent / f"{key}.flac")[0] for key in said]), 16000)
    return " ".join(said.values())


def plain(text):
    return "".join(each for each in text.upper() if unicodedata.category(each)[0] != "P")


@pytest.mark.slow
def test_a_float_wav_at_the_scale_of_integers(tmp_path, real_data):
    read_aloud(real_data, tmp_path / "a.wav", 1)
    soundfile.write(tmp_path / "b.wav", soundfile.read(tmp_path / "a.wav")[0] * 32768, 16000, "FLOAT")
    usual, scaled = api.load("openai/whisper-tiny").transcribe([tmp_path / "a.wav", tmp_path / "b.wav"], language="en")
    assert scaled == usual


@pytest.mark.slow
def test_a_whisper_with_an_added_token(tmp_path, real_data):
    said = read_aloud(real_data, tmp_path / "a.wav", 6)
    network = whisper_tiny()
    embeddings = network.resize_token_embeddings(network.config.vocab_size + 1, mean_resizing=False)
    the = 264
    embeddings.weight.data[-1] = embeddings.weight.data[the]  # the new token takes this one's place
    network.generation_config.suppress_tokens = [*network.generation_config.suppress_tokens, the]
    transcript = heard(saved(tmp_path / "model", network, [" THE"]), tmp_path / "a.wav", "--language", "en")
    assert jiwer.wer(said, plain(transcript["text"])) < 0.25
    assert [each["word"] for each in transcript["words"]] == transcript["text"].split()
    assert " THE " in transcript["text"]


def whisper_without_timestamps(folder, most_positions):
    """Like Moonshine, it takes a clip whole and writes it in one go."""
    network = whisper_tiny()
    network.resize_token_embeddings(network.generation_config.no_timestamps_token_id + 1)
    positions = network.model.decoder.embed_positions
    positions.weight = torch.nn.Parameter(positions.weight[:most_positions].clone())
    network.config.max_target_positions = most_positions
    return saved(folder, network)


@pytest.mark.slow
def test_speech_beyond_a_decoder_s_last_position_is_transcribed(tmp_path, real_data):
    said = read_aloud(real_data, tmp_path / "a.wav", 3)
    transcript = heard(whisper_without_timestamps(tmp_path / "model", 32), tmp_path / "a.wav")
    assert jiwer.wer(said, plain(transcript["text"])) < 0.25
    starts = [each["start"] for each in transcript["words"]]
    assert starts == sorted(starts)
    assert starts[-1] > soundfile.info(tmp_path / "a.wav").duration - 2


@pytest.mark.slow
def test_speech_that_really_repeats_is_kept(tmp_path, real_data):
    eight, rate = soundfile.read(real_data / "fsdd/recordings/8_jackson_0.wav")
    eight = np.pad(soxr.resample(eight, rate, 16000), (0, 4800))
    model = api.load(whisper_without_timestamps(tmp_path / "model", 448))
    four, sixteen = model.transcribe([np.tile(eight, 4), np.tile(eight, 16)], language="en")
    assert len(four.split()) == 4
    assert 12 <= len(sixteen.split()) <= 24  # this model miscounts


def test_a_moonshine_that_loops_does_not_hand_its_loop_over(tmp_path, recogniser):
    folder = shutil.copytree(recogniser("moonshine"), tmp_path / "model")
    network = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    word = transformers.AutoTokenizer.from_pretrained(folder).encode("a", add_special_tokens=False)[-1]
    with torch.no_grad():  # every state becomes this token's embedding, which no other one is near
        for name, weight in network.model.decoder.layers.named_parameters():
            weight *= "norm" in name
        for table in (network.get_input_embeddings().weight, network.get_output_embeddings().weight):
            table[:] = torch.linspace(-1, 1, table.shape[1])
            table[word] *= 3
    network.save_pretrained(folder)
    soundfile.write(tmp_path / "a.wav", speak("abcd " * 5), 16000)
    printed = command("transcribe", folder, tmp_path / "a.wav", "--json").succeeded().out
    assert 1 <= json.loads(printed)["text"].count("a") <= 8

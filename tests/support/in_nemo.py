"""Runs in NeMo's own environment: in_nemo.py FOLDER AUDIO...

It transcribes with our files in the folder, and with small random models that it makes and saves there.
"""

import json
import sys
from pathlib import Path

import sentencepiece
import torch
from nemo.collections.asr import models
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"


def write_tokenizer(folder, kind):
    folder.mkdir()
    text = ["the quick brown fox jumps over a lazy dog", "she sells sea shells"] * 9
    options = {"model_type": kind, "vocab_size": 32, "bos_id": -1, "eos_id": -1, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(text), model_prefix=folder / "tokenizer", **options)
    (folder / "vocab.txt").write_text((folder / "tokenizer.vocab").read_text())
    return {"dir": str(folder), "type": "bpe"}


def random_model(kind, folder):
    encoder = {"feat_in": 80, "n_layers": 2, "d_model": 32, "subsampling": "dw_striding", "subsampling_factor": 8}
    ctc = {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": 32, "num_classes": -1, "vocabulary": []}
    config = {
        "sample_rate": 16_000,
        "tokenizer": write_tokenizer(folder / f"{kind}-tokenizer", "unigram" if kind in ("ctc", "rnnt") else "bpe"),
        "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", "features": 80, "pad_to": 0},
        "encoder": {"_target_": f"{MODULES}.ConformerEncoder", **encoder, "use_bias": kind != "tdt"},
        "decoder": ctc,
    }
    config |= {f"{split}_ds": {"manifest_filepath": None, "shuffle": False} for split in ("train", "validation")}
    if kind == "ctc":
        return models.EncDecCTCModelBPE(OmegaConf.create(config))
    joiner = {"joint_hidden": 16, "activation": "relu", "dropout": 0.1 * (kind == "tdt")}
    config |= {
        "model_defaults": {"enc_hidden": 32, "pred_hidden": 16},
        "decoder": {"_target_": f"{MODULES}.RNNTDecoder", "prednet": {"pred_hidden": 16, "pred_rnn_layers": 2}},
        "joint": {"_target_": f"{MODULES}.RNNTJoint", "jointnet": joiner},
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 3}},
    }
    if kind == "tdt":
        config["joint"]["num_extra_outputs"] = 3
        config["decoding"] |= {"model_type": "tdt", "durations": [0, 1, 2]}
        config["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": [0, 1, 2]}}
    if kind == "hybrid":
        config["aux_ctc"] = {"decoder": ctc, "decoding": {"strategy": "greedy"}}
        return models.EncDecHybridRNNTCTCBPEModel(OmegaConf.create(config))
    return models.EncDecRNNTBPEModel(OmegaConf.create(config))


def main(folder, *files):
    folder = Path(folder)
    torch.manual_seed(0)
    for kind in ("tdt", "rnnt", "ctc", "hybrid"):
        model = random_model(kind, folder)
        output = model.decoder.decoder_layers[0] if kind == "ctc" else model.joint.joint_net[-1]
        output.weight.data *= 8
        output.bias.data[0] = -99  # for its unknown token, NeMo would write a sign
        model.save_to(str(folder / f"{kind}.nemo"))
    found = {}
    for file in folder.rglob("*.nemo"):
        hypotheses = models.ASRModel.restore_from(str(file)).transcribe(list(files), batch_size=1, verbose=False)
        found[str(file.relative_to(folder))] = [" ".join(each.text.split()) for each in hypotheses]
    (folder / "transcripts.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

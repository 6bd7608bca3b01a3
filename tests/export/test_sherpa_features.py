"""What an exported Parakeet makes of the filterbanks that the real sherpa-onnx gives it."""

import numpy as np
import onnx
import sherpa_onnx
import torch
import transformers

from asr_train.export.proof import own_speech
from asr_train.export.sherpa_features import OF_TRANSDUCERS, Filterbank, FromSherpa

# A transducer that writes a token for each value of its features, with the logit 1 + value / 20.
TELLTALE = {
    "encoder": """(float[N,B,T] x, int64[N] l) => (float[N,1,U] y, int64[N] m) {
        flat = Constant<value=int64[3]{1,1,-1}>() y = Reshape(x, flat)
        one = Constant<value=int64[1]{1}>() size = Size(x) m = Reshape(size, one) }""",
    "decoder": """(int32[N,1] t, int32[N] l, float[1,N,1] h, float[1,N,1] c)
        => (float[1,N,1] y, int32[N] m, float[1,N,1] a, float[1,N,1] b) {
        y = Identity(h) m = Identity(l) a = Identity(h) b = Identity(c) }""",
    "joiner": """(float[N,1,1] e, float[N,1,1] d) => (float[N,1,1,4] y) {
        w = Constant<value=float[1,1,1,4]{0.05,0,0,0}>() b = Constant<value=float[4]{1,0,0,1}>()
        scaled = Mul(e, w) y = Add(scaled, b) }""",
}
METADATA = {"vocab_size": 1, "subsampling_factor": 8, "pred_rnn_layers": 1, "pred_hidden": 1, "url": "tdt"}


def filterbanks_in_sherpa(folder, samples, bins):
    for name, text in TELLTALE.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {name} {text}')
        metadata = METADATA | {"feat_dim": bins, "normalize_type": "", "model_type": "EncDecRNNTBPEModel"}
        onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        onnx.save(model, folder / name)
    (folder / "tokens").write_text("a 0\n<blk> 1\n")
    files = [str(folder / name) for name in (*TELLTALE, "tokens")]
    recogniser = sherpa_onnx.OfflineRecognizer.from_transducer(*files, model_type="nemo_transducer")
    stream = recogniser.create_stream()
    stream.accept_waveform(16000, np.pad(samples, (80, 0)))
    recogniser.decode_stream(stream)
    logits = torch.tensor(stream.result.ys_log_probs, dtype=torch.float64).exp().logit()
    return (20 * (logits - 1)).float().view(1, bins, -1)


def test_the_graph_restores_parakeets_features_from_those_of_sherpa(tmp_path):
    samples = own_speech()[0][:32_000]
    extractor = transformers.ParakeetFeatureExtractor(128)
    expected = extractor(samples, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")

    def error_with(given, assumed):
        filterbanks = filterbanks_in_sherpa(tmp_path, samples, given.bins)
        features, mask = FromSherpa(assumed, Filterbank(128))(filterbanks, torch.tensor([filterbanks.shape[2]]))
        assert mask.tolist() == expected["attention_mask"].bool().tolist()
        return (features.mT - expected["input_features"]).square().mean().sqrt()

    assert error_with(OF_TRANSDUCERS, OF_TRANSDUCERS) < 0.12
    assert error_with(Filterbank(128), Filterbank(128)) > 0.25  # as they are

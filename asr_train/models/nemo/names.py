"""What NeMo and transformers each call a FastConformer's weights and sizes."""

CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"

# NeMo's part of a weight's name, and that of transformers.
_PARTS = {
    "encoder.pre_encode.conv.": "encoder.subsampling.layers.",
    "encoder.pre_encode.out.": "encoder.subsampling.linear.",
    ".self_attn.linear_q.": ".self_attn.q_proj.",
    ".self_attn.linear_k.": ".self_attn.k_proj.",
    ".self_attn.linear_v.": ".self_attn.v_proj.",
    ".self_attn.linear_out.": ".self_attn.o_proj.",
    ".self_attn.linear_pos.": ".self_attn.relative_k_proj.",
    ".self_attn.pos_bias_": ".self_attn.bias_",
    ".conv.batch_norm.": ".conv.norm.",
    "decoder.prediction.embed.": "decoder.embedding.",
    "decoder.prediction.dec_rnn.lstm.": "decoder.lstm.",
    "joint.enc.": "encoder_projector.",
    "joint.pred.": "decoder.decoder_projector.",
    "joint.joint_net.2.": "joint.head.",
    "decoder.decoder_layers.0.": "ctc_head.",
}

# The encoder's settings in NeMo, with their defaults there and their names in transformers.
ENCODER = {
    "feat_in": (None, "num_mel_bins"),
    "n_layers": (None, "num_hidden_layers"),
    "d_model": (None, "hidden_size"),
    "n_heads": (4, "num_attention_heads"),
    "subsampling_factor": (4, "subsampling_factor"),
    "subsampling_conv_channels": (-1, "subsampling_conv_channels"),
    "conv_kernel_size": (31, "conv_kernel_size"),
    "xscaling": (True, "scale_input"),
    "use_bias": (True, "attention_bias"),
    "pos_emb_max_len": (5000, "max_position_embeddings"),
    "dropout": (0.1, "dropout"),
    "dropout_att": (0.0, "attention_dropout"),
}

# By section: the settings of which transformers knows one value. That is NeMo's default too, but for `subsampling`.
FIXED: dict[str, dict[str, object]] = {
    "preprocessor": {
        "sample_rate": 16_000,
        "normalize": "per_feature",
        "window": "hann",
        "frame_splicing": 1,
        "log": True,
        "lowfreq": 0,
        "highfreq": None,
        "mag_power": 2.0,
        "mel_norm": "slaney",
        "exact_pad": False,
    },
    "encoder": {
        "subsampling": "dw_striding",
        "self_attention_model": "rel_pos",
        "att_context_size": [-1, -1],
        "conv_norm_type": "batch_norm",
        "conv_context_size": None,
        "causal_downsampling": False,
        "untie_biases": True,
        "feat_out": -1,
        "reduction": None,
    },
}


def in_transformers(name: str) -> str:
    name = name.replace("joint.joint_net.1.", "joint.joint_net.2.")  # its place in a joiner without dropout
    for theirs, stock in _PARTS.items():
        name = name.replace(theirs, stock)
    return name


def in_nemo(name: str) -> str:
    for theirs, stock in _PARTS.items():
        name = name.replace(stock, theirs)
    return name

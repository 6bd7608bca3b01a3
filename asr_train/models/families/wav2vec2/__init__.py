"""wav2vec2, HuBERT and WavLM, through transformers."""

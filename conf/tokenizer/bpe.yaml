kind: bpe
vocab_size: 500

kind: unigram
vocab_size: 500

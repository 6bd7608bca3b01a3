from asr_train.audio.levels import ReadSamples, cut_at_pauses, part_of, quietest  # noqa: F401  # MOVED

# Lets a run that was started under DeepSpeed go on without it.
stage: null
config: null

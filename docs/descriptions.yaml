# What each setting and command means. generate.py joins this with the types and defaults in the code.
# A section with `for` describes its keys only for those families or objectives. Any other describes them for all.

settings:
- title: The run
  keys:
    output_dir: The run folder. With `+exp=NAME` it is `exp/NAME`
    seed: Decides the initial weights, the order of the data, augmentation and dropout
    resume: "`auto` resumes if there is a checkpoint, `never` refuses a used folder, and a checkpoint's path [goes back to it](checkpoints.md#going-back)"
    init_from.path: "[Weights to start from](checkpoints.md#starting-from-other-weights). They are not applied on a resume"
    init_from.rename: "`{old:new}` prefixes of weights, applied first"
    init_from.excludes: Prefixes of weights not to load

- title: Training
  keys:
    train.max_steps: The run ends after this many steps, or at `train.max_epoch` if that comes first
    train.max_epoch: The run ends after this many epochs
    train.default_epochs: The length of a run that has neither limit. `auto` [goes by the data](fine_tuning.md#the-rate-and-the-length)
    train.max_minutes: Save and stop after this long. It applies to one command. A command with no step left to make still finishes the run
    train.accum_grad: Micro-batches per rank in a step. It changes the memory, and not the gradient. `auto` [measures what fits](engines.md#memory)
    train.grad_clip: The largest 2-norm of the gradient, or 0 for no limit. Losses are means per token
    train.log_interval: Steps between log lines. `auto` [follows the run's length](configuration.md#warm-up-and-validation)
    train.validate_interval: Steps between validations, or null for each epoch. The last step is always validated
    train.validate_first: Validate the starting weights as step 0, without ranking them. `auto` does so if all of them are trained
    train.early_stopping_patience: Stop after this many validations without a better `checkpoint.metric`. `train.validate_interval=auto` then means each epoch
    train.max_nonfinite_steps: Stop after this many skipped steps in a row. An fp16 overflow counts only once the loss scale cannot fall
    train.startup_timeout_seconds: The longest time from the end of indexing and labelling to the end of the first step
    train.step_timeout_seconds: The longest time for a step, or for one batch of a validation
    train.save_timeout_seconds: The longest time for a save, or for one checkpoint of the final average
    train.barrier: All ranks wait for each other before each optimizer step
    train.keep_frozen_mb: Room on the host for [what frozen layers give](engines.md#speed) for each clip. `auto` is 1,000 on a CPU whose engine shards no weights, and otherwise 0
    train.gc_interval: Steps between collections of Python's garbage, which all ranks make at once
    train.profile_steps: Steps for which each rank writes a Chrome trace to `profile/`
    train.tensorboard: Write `tensorboard/`
    train.trackers: Accelerate's trackers, such as `[wandb,mlflow]`. Their own environment variables give the credentials, and say whether a resume is a new run in them. Only MLflow has been run
    train.tracker_project: The project's name in those trackers
    train.report: Keep `report.html` current, with at most 2% of the run's time
    train.estimate_time: Print a new run's expected time, after about 20 s of its steps

- title: Optimizer and schedule
  keys:
    optim.name: "`adamw` or [`muon`](configuration.md#the-optimizer)"
    optim.lr: The peak learning rate. `auto` is for fine-tuning, and [goes by the model and the data](fine_tuning.md#the-rate-and-the-length)
    optim.betas: As in torch's AdamW. The first is also the decay of Muon's momentum
    optim.eps: As in torch's AdamW
    optim.weight_decay: It is not applied to biases and norms
    optim.lr_scales: Factors on the rate by prefix, such as `{network.lm_head:10}`. The longest match counts
    schedule.name: "`cosine` and `linear` decay over the whole run, so a higher limit on steps or epochs changes their rates"
    schedule.warmup_steps: The rate rises linearly up to this step. `auto` [follows the run's length](configuration.md#warm-up-and-validation), or your own DeepSpeed JSON
    schedule.final_share: The share of the peak rate at which `cosine` and `linear` end

- title: Reading data
  keys:
    data.train: The training data, as a path, a URL or [a list of corpora](data.md#several-corpora)
    data.valid: The validation data, in the same form. Each corpus is scored separately
    data.unlabelled: "[Speech without transcripts](adapting.md#from-audio), to learn from, in the same form. With it, `data.train` may be left out"
    data.keep: Speech, with or without transcripts, that a fine-tune must stay good at, in the same form. It is replayed in training, and a part is scored before and after
    data.valid_share: Hold out about this share of each corpus in place of `data.valid`, in whole speakers and recordings where the corpus allows. `auto`, the default for a fine-tune, holds out enough for a verdict
    data.max_valid_hours: A larger validation set is cut to a sample of this size, which is the same for every seed. It also bounds `data.valid_share`
    data.format: One of the [formats](data.md#formats). By default it is detected from the content
    data.columns: The [columns](data.md#columns) that play each role, as in `{text:raw_text,speaker:who}`. An empty name says that none does
    data.subset: Which configuration of a Hugging Face data set, such as its language
    data.audio_root: Where the audio is, if it has moved. Leading folders are removed from each path until the rest names a file under this folder or URL
    data.channel: The channel to use, counted from 0, unless the manifest names one. By default all are mixed
    data.transcripts_beside: Read the transcripts that lie beside recordings. With false, such a folder is audio without text, as it is for `transcribe`
    data.allow_commands: Run audio entries that end in `|` as shell commands. Allow it only for manifests that you trust
    data.allow_remote: Fetch the URLs that a manifest's rows name. Allow it only for manifests that you trust, since they choose where your machine sends requests
    data.durations: "Which training clips are [measured](remote_data.md#lengths). `measured`: all. `stated`: those without a stated length. `auto`: those, and all on disk"
    data.cache_dir: Where [indexes](data.md#the-index) are kept. By default it is `$ASR_TRAIN_CACHE`, or else `asr_train` under `$XDG_CACHE_HOME` or `~/.cache`
    data.reindex: Build the index again. It applies to one command
    data.min_seconds: Leave shorter utterances out of training. The log says what each filter drops
    data.max_seconds: Leave longer utterances out of training
    data.min_tokens: Leave utterances with fewer tokens out of training
    data.max_tokens: Leave utterances with more tokens out of training
    data.max_skipped_share: The share of a corpus's clips, or of its hours, that may be skipped before the run stops
    data.retry_seconds: How long to [wait for audio](faults.md#outages) that cannot be reached. The pauses between tries grow from 0.25 s to 8 s
    data.check_text: Skip transcripts that are [plainly not speech](data.md#text-that-is-not-what-was-said) or are in another language's script, and refuse a corpus of translations
    data.skip_missing: Go on without audio that does not come back. A validation clip is then left out of the scores, and missing noise is left out

- title: Steps and mixing
  keys:
    data.step_seconds: The most audio in one step, over all ranks and micro-batches. A longer utterance gets a step to itself
    data.temperature: Each corpus's share of an epoch is proportional to hours^(1/temperature), unless the corpora have weights
    data.sort_pool: How many utterances are sorted by length at a time. A smaller pool gives more varied batches and more padding
    data.shard_window: How many [shards](data.md#shards) are shuffled together. A Parquet file counts as one for each 128 MiB
    data.num_workers: Loader processes per rank. `auto` is none on a CPU and up to 8 beside a GPU. It never changes the result
    data.keep_audio_mb: Memory per rank for keeping decoded audio between epochs. An hour takes 230 MB for each speed. It never changes the result

- title: Augmentation
  keys:
    data.augment.speeds: Speed perturbation. One of these is drawn each time an utterance is used
    data.augment.gain_db: A random gain of up to this many dB, up or down
    data.augment.noise_dir: A folder of noise recordings
    data.augment.noise_probability: How often noise is added
    data.augment.noise_min_snr_db: The lowest signal-to-noise ratio
    data.augment.noise_max_snr_db: The highest signal-to-noise ratio
    data.augment.reverb_dir: A folder of room impulse responses
    data.augment.reverb_probability: How often one is applied
    model.specaugment.frequency_masks: How many bands SpecAugment hides. A speech LLM keeps its encoder's own SpecAugment
    model.specaugment.frequency_width: The widest band, in bins, or 0 for none. wav2vec2 hides projected features, and a `pretrained` model that reads the waveform has the bands taken out of its audio
    model.specaugment.time_masks_per_second: How many spans of time are hidden
    model.specaugment.time_width: The longest span, or 0 for none. It counts in frames of 10 ms, or in wav2vec2's own, and is at most a fifth of the clip
    model.specaugment.time_warp: Varies the tempo. The clip is cut about twice a second, and each cut moves by up to this many frames. A `pretrained` model that reads the waveform refuses both warps
    model.specaugment.frequency_warp: Imitates other speakers. The spectrum is cut in three, and each cut moves by up to this many bins

- title: Text
  keys:
    text.unicode: The Unicode normal form. The `text` settings are stored with the model, and used again in scoring
    text.case: The letter case of the transcripts
    text.remove_punctuation: Remove Unicode's punctuation, except an apostrophe inside a word
    text.language: Whose rules change the case of an utterance without a language, such as `tr`. `auto` is `model.language`, and null applies none
    text.style: "`auto`: the starting model supplies the case and punctuation that labels lack, unless `text.case` or `text.remove_punctuation` is set. `given`: labels are trained on as they are"
    tokenizer.kind: The units to learn from the training text. By default they are the starting model's, or else characters
    tokenizer.vocab_size: The most pieces that `bpe` or `unigram` learns, from at most 2 million sentences. Characters that those cannot spell are added
    tokenizer.path: "An existing tokenizer: a SentencePiece model, a JSON list of characters, or a model, checkpoint or run folder"
    tokenizer.grow: Let a starting model's [vocabulary](pretrained.md#vocabulary) follow the transcripts' characters, case and script. With false, utterances that it cannot spell are skipped

- title: Checkpoints
  keys:
    checkpoint.interval: Steps between saves
    checkpoint.minutes: Also save after so long without a save
    checkpoint.background: Write while training goes on. This keeps a copy of the state in host memory, shared among the ranks
    checkpoint.keep_nbest_models: Keep this many of the best checkpoints, and always the newest. If fewer have a score, the newest unscored ones are kept too
    checkpoint.keep_optimizer_states: Keep the optimizer's state, which is two thirds of an AdamW checkpoint, only in this many of the newest. The others can be averaged but not resumed. With 1, a damaged checkpoint has none to fall back on
    checkpoint.avg_nbest_model: How many of the best checkpoints are averaged
    checkpoint.metric: What [ranks checkpoints](results.md#how-final-is-chosen). A missing or NaN score is not ranked, and the newer of two equals wins
    checkpoint.valid_set: The name of the validation set that ranks. By default it is the first
    checkpoint.final: Which candidate becomes `final/`. `auto` goes by their scores, and also tries the start and mixes with it. `last` is exactly the last weights
    checkpoint.start_share: The starting weights' share in `final/`. `auto` [goes by the scores](results.md#how-final-is-chosen), and 0 mixes nothing in
    checkpoint.excludes: Prefixes of [frozen weights to leave out](checkpoints.md#prefixes-and-exclusion) of what is saved
    checkpoint.check_space: Refuse a run that may not fit on its disk. Turn it off for a disk that reports too little

- title: Labelling
  keys:
    labelling.teacher: The model that [first labels](adapting.md#from-audio) `data.unlabelled`. `auto` is a fine-tune on `data.train` if there is any, and otherwise `start`, which is the run's starting model
    labelling.rounds: How many times the audio is labelled and learnt from. Each round's model labels for the next.
    labelling.keep_share: The share of the labels, from the least doubtful, that is trained on
    labelling.trust_code: Import the user's own class that the teacher names

- title: Decoding
  keys:
    decoding.method: One of the [methods](evaluation.md#decoding). Use `greedy` if validations take too long
    decoding.beam: The width of the beam, at most 1000. Use 30 or more with a language model
    decoding.length_penalty: "`attention_beam` divides each score by the hypothesis's length to this power. With 0, only a hypothesis that is over 5 tokens longer than the likeliest gets a bonus, since the likeliest may have skipped a sentence"
    decoding.ctc_weight: CTC's share of the score in `rescoring`. The decoder has the rest
    decoding.lm: A [language model](evaluation.md#language-models), as an ARPA file or the `lm.ngrams` of an adapted model
    decoding.lm_weight: The language model's weight. Scores are natural logarithms
    decoding.word_bonus: Added for each word, with an ARPA file
    decoding.hotwords: "[Phrases to favour](streaming.md#hotwords). In training they need a `decoding.method` with a beam"
    decoding.spellings: The [term that is written](adapting.md#a-glossary) in the place of each phrase
    decoding.hotword_weight: Their bonus for each letter, which is tripled for a Chinese or Japanese character. No token earns more than three times this
    decoding.chunk_ms: Decode [as a stream](streaming.md#decoding-a-stream) in such chunks, in validation too. It must be a multiple of the model's frame, which is usually 40 ms, and Nemotron takes only a few sizes. The validation loss stays that of whole clips
    decoding.endpoint_ms: A stream's segment ends after so long without a token. A few hundred milliseconds can split a word
    decoding.speech_detector: Whether only speech gets text. With null it is on, unless the run finds that a corpus's transcribed clips are other sounds than speech

- title: Devices and precision
  keys:
    device: "`auto` takes a GPU if there is one"
    use_bf16: Autocast to bf16. Features and losses stay fp32. It also works on a CPU, slowly
    use_fp16: Autocast to fp16, with a loss scale
    auto_precision: "Set by `precision=auto`: bf16 where the device has it (AMX on a CPU), else fp16 on a GPU, else fp32"
    weights_dtype: The dtype of trained weights, which keep fp32 masters. By default it is [the engine's](engines.md#precision). fp16 needs `use_fp16`
    frozen_dtype: The dtype of frozen weights, a teacher and a reference. `bf16` halves their memory. `int8` and `nf4` [quantise](engines.md#large-models-on-small-cards) their linear layers
    loss_scale.fixed: A constant scale for fp16
    loss_scale.initial_power: The scale starts at 2 to this power
    loss_scale.window: The scale doubles after this many good steps in a row
    loss_scale.hysteresis: With 2, the first overflow after a doubling is tolerated, and each later one halves the scale
    loss_scale.minimum: The scale never falls below this
    activation_checkpointing: Recompute each block in the backward pass, to save memory
    compile: Compile each kind of block, for any shape. It may be compiled again for a micro-batch of one row. Subsampling, validation and sampling are not compiled
    compile_backend: The back end of `torch.compile`
    tf32: Allow TF32 matrix products on a GPU
    deterministic: Use deterministic kernels, which a GPU needs for bit-identical resumes. CTC then runs on the host

- title: Sharding
  keys:
    fsdp.enabled: Set by `fsdp=`. Each block is a unit, and gradients are reduced after every micro-batch so that they stay sharded
    fsdp.reshard_after_forward: Free a block's gathered weights after its forward pass
    fsdp.cpu_offload: Keep the shards in host memory
    fsdp.param_dtype: The dtype in which weights are gathered. By default it is the precision
    fsdp.reduce_dtype: The dtype in which gradients are reduced. By default it is the precision
    deepspeed.stage: The ZeRO stage, set by `deepspeed=`. It needs the `deepspeed` extra
    deepspeed.offload_optimizer: Keep the optimizer's state on the host. NVMe is refused
    deepspeed.offload_param: Keep the weights on the host
    deepspeed.reduce_bucket_size: In elements. By default it is DeepSpeed's, or under ZeRO-3 it follows a block's size
    deepspeed.allgather_bucket_size: In elements. By default it is DeepSpeed's
    deepspeed.prefetch_bucket_size: In elements. By default it follows a block's size, so that about two blocks are whole at a time
    deepspeed.config: "[A JSON file of your own](engines.md#your-own-deepspeed-json)"
    shard_inference: Keep weights [sharded in validation](engines.md#large-models), in sampling, and in a teacher or reference. `auto` does so if they would take over a third of a GPU's free memory, or a tenth of the host's

- title: Every model
  keys:
    model.family: Set by `model=`, or `module:Class` for [a model of your own](../egs/custom_model/README.md)
    model.freeze: '[Prefixes](checkpoints.md#prefixes-and-exclusion) of weights not to train'

- title: Conformer
  for: [conformer]
  keys:
    model.features: "`sherpa` means sherpa-onnx's filterbanks, which reach 7,600 Hz and cover a clip's ends. A transducer needs them for that export. `kaldi` means Kaldi's defaults"
    model.mel_bins: The number of filterbank bins, from 4 to 128
    model.normalise_each_bin: Remove each clip's mean spectrum. False removes only its level, which suits clips of one word
    model.subsampling: How many frames of 10 ms become one. CTC needs a frame for each token, and one between repeats
    model.deep_subsampling: Four convolutions with layer norms, which learn far faster from little speech. False gives the published kind, with two or three convolutions
    model.subsampling_channels: The deep kind's convolutions have a half, one, one and two times as many. Wide subsampling costs more than all the blocks of a small model
    model.separable_subsampling: Without deep subsampling, make the convolutions after the first depthwise
    model.layers: The number of blocks
    model.width: Their width, which must be a multiple of twice `model.heads`
    model.heads: The number of attention heads
    model.feed_forward: The width of the feed-forward modules
    model.kernel: The size of each block's convolution, which must be odd
    model.self_attention: False leaves the attention out of each encoder block
    model.macaron: Give each block a feed-forward module at its start too
    model.dropout: The share of values that are dropped
    model.layer_drop: The share of blocks that are skipped
    model.decoder_layers: The blocks of an attention decoder, or 0 for none
    model.label_smoothing: That of the attention decoder's loss
    model.consistency_weight: Above 0, each clip is seen under two draws of SpecAugment and dropout, and `loss_consistency` is the KL between their CTC outputs. This doubles a step's cost. A fifth of `model.ctc_weight` is usual
    model.experts: Above 1, each block's second feed-forward module is a mixture of this many experts
    model.experts_per_frame: How many experts each frame goes to
    model.balance_weight: The weight of `loss_balance`, which evens out the experts' load within each clip
    model.streaming: Train the model to [decode in chunks](streaming.md#training-for-streams) as well as whole
    model.chunks.shortest_ms: The shortest chunk in training. Sizes are drawn evenly on a logarithmic scale
    model.chunks.longest_ms: The longest chunk in training
    model.chunks.whole_share: The share of clips that are trained on whole
    model.chunks.left_ms: How far attention reaches back before its chunk, in training and in decoding
    model.chunks.lookahead: The frames that a convolution sees ahead within its chunk. 0 makes it strictly causal

- title: Transducer
  for: [conformer, wav2vec2]
  keys:
    model.ctc_weight: CTC's share of the loss. A transducer or an attention decoder has the rest, and 0 leaves CTC out
    model.transducer.width: The width of the predictor and the joiner. 0 leaves the transducer out
    model.transducer.context: How many tokens the predictor sees
    model.transducer.predictor_drop: The share of positions at which training hides the predictor. With a small corpus, this keeps it from learning the sentences by heart
    model.transducer.prune_range: The token positions that the loss keeps in each frame. Null gives the full loss, which needs memory for frames x tokens x classes
    model.transducer.one_token_a_frame: Count only paths with at most one token in a frame, since our searches and sherpa-onnx's write no more. An utterance with more tokens than frames is then skipped
    model.transducer.warmup_steps: Over these steps the pruned loss's weight rises from 0.1 to 1, and the simple loss's falls from 1 to 0.5

- title: Every pretrained model
  for: [whisper, wav2vec2, pretrained, speech_llm]
  keys:
    model.pretrained: A Hugging Face name or a folder. For a speech LLM it is the language model
    model.revision: A commit, tag or branch on the Hub. Wherever a model is named, `NAME@REVISION` does the same
    model.dropout: Sets every dropout in the model. By default each keeps its own
    model.lora.rank: Above 0, freeze the model and train adapters of this rank. `auto` gives them to [a large model](fine_tuning.md#lora)
    model.lora.alpha: An adapter's output is scaled by alpha / rank. By default alpha is twice the rank
    model.lora.targets: The linear layers to adapt, such as `[q_proj,v_proj]`. By default they are all in the repeated blocks, and so not a transducer's predictor or joiner. WavLM's attention takes none

- title: Whisper
  for: [whisper]
  keys:
    model.language: The [language](pretrained.md#languages) of utterances without their own, as `zh`, `zh-CN` or `Chinese`, and the one that the result prefers. By default the starting model detects it. `auto` stores none
    model.language_map: Treat languages that Whisper lacks as ones that it has, as in `{ug:uz,gsw:de}`. Otherwise `model.language` stands in, or the one that the starting model takes it for. `nb`, `jv`, `fil`, `iw` and `cmn` need no entry
    model.task: The task of utterances without their own. By default it is that of the pretrained model. Whisper translates only into English
    model.window: "What training computes of the silence that pads a clip to 30 s: [a few dozen frames that stand for all of it](models.md#whispers-window), only 0.5 s, or all"
    model.decoding_window: "`full` decodes as stock transformers does. `real` is several times faster on short clips, but only a model that was fine-tuned on real lengths copes with it"
    model.freeze_encoder: Train only the decoder
    model.freeze_embeddings: Do not train the token embeddings, which keeps the timestamps as they were. Those of a new script are still trained
    model.join_share: The share of the audio that is [joined into windows](long_recordings.md#fine-tuning-whisper) of up to 30 s. Neighbours up to 1.5 s apart keep the audio between them, except in shards. Corpora, languages and tasks are never mixed
    model.timestamp_share: The share of examples with timestamps. With 0, the model decodes long audio in chunks as other families do, without the guards
    model.split_seconds: Longer utterances are written as several timed segments of at least 2 s, split at their pauses. Null keeps each whole, and translations are never split
    model.prompt_share: The share of examples that get the text before them as a prompt, as faster-whisper and whisper.cpp give it
    model.no_speech_share: The share of added examples of generated room noise, for which the model learns to write nothing
    model.decodable_targets: Whisper's decoding forbids some tokens, such as brackets and quotes. This allows those that your transcripts use, in exports too, and keeps a target from starting with a stray space

- title: wav2vec2, HuBERT and WavLM
  for: [wav2vec2]
  keys:
    model.new_head: Make a new head, `network.lm_head`, for a tokenizer that is learnt from the data. A kept head learns fastest from text in its own case
    model.freeze_feature_extractor: Do not train the convolutions over the waveform

- title: Any other recogniser
  for: [pretrained]
  keys:
    model.language: The [language](pretrained.md#languages) of utterances without their own, and the one that the result prefers. By default the starting model detects it, if it can. `auto` stores none
    model.adapter: One of MMS's adapters. By default it is that of `model.language`
    model.new_head: For CTC and transducers, [replace the vocabulary](pretrained.md#vocabulary) by one that is learnt from the data
    model.new_lr_scale: LoRA, and a CTC or transducer output layer that is new or has grown, learn at this multiple of `optim.lr`. An entry in `optim.lr_scales` replaces it
    model.freeze_encoder: Train only what follows the speech encoder, and MMS's adapters. Checkpoints then leave the encoder out
    model.freeze_feature_extractor: Do not train the convolutions over the waveform, in the relatives of wav2vec2

- title: Speech LLM
  for: [speech_llm]
  keys:
    model.encoder: A Whisper or wav2vec2 model, or a model folder of ours such as `exp/an4/final`
    model.freeze_encoder: Do not train the encoder
    model.freeze_llm: Do not train the language model, apart from LoRA's adapters
    model.stack: The projector joins this many frames into one position
    model.projector_width: The projector's inner width
    model.prompt: The prompt of utterances without their own. It is always plain text
    model.template: Where the audio and the prompt go. It may hold the language model's special tokens, such as its chat markup

- title: Every objective
  keys:
    objective.name: Set by [`objective=`](objectives.md)
    objective.trust_code: Allow a teacher or reference that is [a model of your own](../egs/custom_model/README.md)

- title: Supervised training
  keys:
    objective.anchor_weight: The weight of the penalty that [keeps what the model knew](fine_tuning.md#keeping-what-the-model-knew). `auto` sets it for a pretrained recogniser, and 0 turns it off

- title: Distillation
  for: [distill]
  keys:
    objective.teacher: The teacher, as any [`MODEL`](commands.md)
    objective.targets: Learn from the teacher's `logits` or `transcripts`. `auto` takes logits if they line up with the student's, and the log says why
    objective.weight: The distillation's share of the loss. The supervised loss has the rest
    objective.temperature: The softmax temperature T, for logits
    objective.min_confidence: Drop the teacher's transcripts that have a lower confidence. `skipped.jsonl` lists them
    objective.language: The language for a teacher that takes one and has none stored. By default it is the student's

- title: DPO and GRPO
  for: [dpo, grpo]
  keys:
    objective.reference: The reference, as any `MODEL` with the same tokenizer. By default it is the starting weights, which a resume reads again
    objective.head: The head to train, `ctc` or `decoder`. `auto` takes the one that `decoding.method` searches with

- title: DPO
  for: [dpo]
  keys:
    objective.beta: β in [the loss](objectives.md#dpo)
    objective.label_smoothing: ε in the loss
    objective.ipo: Use the IPO loss, (h − 1/(2β))²
    objective.supervised_weight: The weight of an added supervised loss. Without it, DPO may make both transcripts less likely
    objective.pairs: "Where a rejected transcript comes from. `manifest`: its `rejected` field, which must differ from the text. `model`: the likeliest wrong hypothesis. `auto`: the field if there is one"
    objective.beam: The width of the search for that hypothesis, which runs in every step

- title: GRPO
  for: [grpo]
  keys:
    objective.group: Samples per utterance
    objective.temperature: The temperature of the samples, at which r and KL in [the loss](objectives.md#grpo) are computed too
    objective.top_p: Sample from the likeliest tokens that have this much probability
    objective.updates: How many steps in a row train on the same samples. An epoch has this many times as many steps
    objective.clip: r is clipped to 1 ± this. It has no effect in the first update on a group, where r is 1
    objective.kl_weight: The weight of the KL penalty
    objective.reward: "`wer` or `cer` for the negative error rate, as a fraction, or `module:function` for your own"

commands:
  train: "[Configuration](configuration.md) explains it, and [Settings](settings.md) lists the keys."
  resume: "[Checkpoints](checkpoints.md#resuming) says what may change."
  check: "[Data](data.md#checks) lists the checks. The exit status is 1 if an utterance is unusable."
  list: Each utterance has its measured duration, or the stated one if its audio is remote.
  pack: "[Data](data.md#shards) describes the shards."
  transcribe: >-
    [Evaluation](evaluation.md#transcripts) describes the output. The exit status is 1 if some audio could not be read.
    An ID that would break its line is written as a JSON string, which `score` reads back.
  evaluate: "[Evaluation](evaluation.md#scoring) explains the rates."
  compare: >-
    [Comparing models](comparing.md) explains it. The exit status is 1 if a requirement is not met, or a score is
    incomplete.
  serve: "[Serving](serving.md) explains it. It prints the base URL for clients."
  adapt: "[Adapting](adapting.md#from-text) explains it."
  align: "[Long recordings](long_recordings.md#aligning) explains it. The exit status is 1 if some recording gave no cut."
  audit: >-
    [Long recordings](long_recordings.md#finding-wrong-transcripts) explains it. By default `--max-score` is the median
    score plus three interquartile ranges, up to 0.6, but at least the median plus 0.2. Utterances that could not be
    judged stay in the clean manifest.
  score: >-
    Lines without IDs are compared in order, so an empty transcript needs an empty line. Lines are taken to have IDs if
    a tab follows the first word, if the first words look like IDs (with underscores, digits or audio suffixes) or are
    the other file's IDs, or if the ID is in brackets at the end, as in sclite's `trn`. A `|`, comma or semicolon may
    follow an ID. In doubt, the command asks for `--ids` or `--no-ids`.
  ngram: >-
    The model has interpolated Kneser-Ney smoothing with a discount of 0.75, and each Chinese or Japanese character is
    a word. It is counted in memory, so use KenLM's `lmplz` for more than a few million words.
  average: It holds one tensor at a time, and takes integer and boolean buffers from the newest checkpoint.
  export: "[Export](export.md) says which models each format takes."
  report: "[Results](results.md#the-report) describes the page."

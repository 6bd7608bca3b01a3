"""What each export refuses. Training says the same before its first step."""

from asr_train.core.errors import UserError
from asr_train.export.sherpa.loaders import offline_loader
from asr_train.models.contract import Recogniser
from asr_train.models.heads.ctc import Ctc

HF = "--format hf"
ADAPTER = "--format hf --adapter"
ONNX = "--format onnx"
CT2 = "--format ct2"
GGML = "--format ggml"
SHERPA = "--format sherpa"


def obstacles(model: Recogniser) -> dict[str, str | None]:
    """For each export's options: why it would refuse this model, or None."""
    name = type(model).__name__
    stock = model.transformers_export()
    has_ctc = isinstance(model.named_heads().get("ctc"), Ctc)
    found = {
        HF: stock.obstacle if stock else f"transformers has no class for a {name}",
        ONNX: model.tracing_obstacle if has_ctc else f"it takes CTC models, and this {name} is not one",
    }
    if has_ctc or "transducer" in model.named_heads():
        loader = offline_loader(model)
        found[SHERPA] = loader if isinstance(loader, str) else None
    if stock and stock.network.config.model_type == "whisper":  # not worth a mention for other models
        config = stock.network.config
        is_standard = config.vocab_size in range(51_864, 51_867) and config.max_source_positions == 1500
        found |= dict.fromkeys((CT2, GGML), None if is_standard else "it takes only OpenAI's vocabularies and window")
    if stock and hasattr(stock.network, "peft_config"):
        unchanged = stock.adapter_obstacle or found[HF]
        found[ADAPTER] = "an adapter cannot change its base model's vocabulary" if stock.new_vocabulary else unchanged
    return found


def describe_exports(model: Recogniser) -> str:
    found = obstacles(model)
    possible = " or ".join(options for options, obstacle in found.items() if not obstacle)
    by_obstacle = {each: " or ".join(key for key in found if found[key] == each) for each in found.values() if each}
    refused = "".join(f" Not {options}: {obstacle}." for obstacle, options in by_obstacle.items())
    return f"Export: {possible or 'none is possible'}.{refused}"


def require_possible(model: Recogniser, options: str) -> None:
    found = obstacles(model)
    if options in (CT2, GGML):
        found.setdefault(options, f"it takes Whisper, and this is a {type(model).__name__}")
    if options == SHERPA:
        found.setdefault(options, str(offline_loader(model)))
    if options not in found:
        require_possible(model, HF)
        raise UserError("--adapter needs a model that was trained with model.lora.rank. Leave it out.")
    obstacle = found[options]
    if obstacle:
        other = next((each for each in found if not found[each]), None)
        raise UserError(f"{options} cannot export this model: {obstacle}." + (f" Use {other}." if other else ""))

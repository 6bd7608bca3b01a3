"""The loss that balances a mixture of experts."""

from torch import Tensor


def imbalance(router_logits: Tensor, mask: Tensor, chosen: int) -> Tensor:
    """[rows]: the Switch Transformer's balancing loss of each clip, times its real positions. Even routing gives 1.

    It is taken within a clip, not over a batch, so that it does not depend on how a step is split.
    `router_logits` is [rows, positions, experts], and `chosen` is the number of experts that a position uses.
    """
    probabilities = router_logits.float().softmax(-1)
    real = mask[..., None]
    used = probabilities.new_zeros(probabilities.shape).scatter_(-1, probabilities.topk(chosen).indices, 1 / chosen)
    shares = (used * real).sum(1) / real.sum(1).clamp_min(1)
    return probabilities.shape[-1] * (shares * probabilities.where(real, 0).sum(1)).sum(-1)

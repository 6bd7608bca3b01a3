"""The Conformer encoder. Padding is masked before every convolution, and no layer uses batch statistics."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.features import Lengths
from asr_train.audio.rounded_shapes import with_rounded_shape
from asr_train.core.batch import Batch, length_mask
from asr_train.models.deferred import deferrable
from asr_train.models.encoders.base import Encoder
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.subsampling import DeepSubsampling, Subsampling
from asr_train.models.encoders.front_end import FilterbankFrontEnd
from asr_train.models.layers import Dropout, FeedForward, SelfAttention, imbalance, rotary_angles
from asr_train.models.outputs import Encoded, Term


class Depthwise(nn.Conv2d):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, width, (1, kernel), groups=width)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, frames, width] -> the same"""
        assert self.bias is not None
        if torch.compiler.is_dynamo_compiling():  # false in an export, which must have plain operators
            return _operator(states, self.weight.to(states.dtype), self.bias.to(states.dtype))
        return _convolve(states, self.weight, self.bias)


def _convolve(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolves with time as the height rather than the width, which makes a CPU's backward pass thrice as fast."""
    maps = F.conv2d(_as_maps(states), weight.mT, bias, padding=(weight.shape[3] // 2, 0), groups=len(weight))
    return _as_states(maps, states)


def _as_maps(states: Tensor) -> Tensor:
    """[rows, frames, width] -> [rows, width, frames, 1], which is then channels-last without a copy."""
    return with_rounded_shape(states[:, :, None].permute(0, 3, 1, 2))


def _as_states(maps: Tensor, like: Tensor) -> Tensor:
    states = maps.permute(0, 2, 3, 1).squeeze(2)
    if states.is_cpu:
        return states
    return states[: like.shape[0], : like.shape[1]]


# inductor compiles a convolution's gradient again for each length. It does not look inside these two operators.


@torch.library.custom_op("asr_train::depthwise", mutates_args=())
def _operator(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _convolve(states, weight, bias).contiguous()


@torch.library.custom_op("asr_train::depthwise_gradients", mutates_args=())
def _gradients(incoming: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for_maps, for_weight, for_bias = torch.ops.aten.convolution_backward(
        _as_maps(incoming),
        _as_maps(states),
        weight.mT,
        bias_sizes=[len(weight)],
        stride=[1, 1],
        padding=[weight.shape[3] // 2, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=len(weight),
        output_mask=[True, True, True],
    )
    return _as_states(for_maps, states).contiguous(), weight.new_empty(weight.shape).copy_(for_weight.mT), for_bias


def _gradient_shapes(incoming: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return states.new_empty(states.shape), weight.new_empty(weight.shape), weight.new_empty(len(weight))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


_operator.register_fake(lambda states, _weight, _bias: states.new_empty(states.shape))
_operator.register_autograd(lambda ctx, incoming: _gradients(incoming, *ctx.saved_tensors), setup_context=_save_inputs)
_gradients.register_fake(_gradient_shapes)


class Past:
    """What a block remembers of a stream, and updates. It is no tuple, which a sharding engine would copy."""

    def __init__(self, gated: Tensor, keys_and_values: Tensor | None = None) -> None:
        self.gated = gated
        self.keys_and_values = keys_and_values


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.depthwise = Depthwise(width, kernel)
        self.inner_norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, width)

    def forward(self, states: Tensor, mask: Tensor, visible: Tensor, past: Past | None = None) -> Tensor:
        gated = F.glu(self.gate(self.norm(states))) * mask[..., None]
        return self.output(F.silu(self.inner_norm(self._over_time(gated, visible, past))))

    def _over_time(self, gated: Tensor, visible: Tensor, past: Past | None) -> Tensor:
        return self.depthwise(gated)


class CausalConvolution(Convolution):
    """A convolution that ends at the present frame. A few more taps see the next frames, within their chunk."""

    def __init__(self, width: int, kernel: int, lookahead: int) -> None:
        super().__init__(width, kernel)
        self.delay = kernel // 2  # the depthwise kernel is centred, so its output is taken this much earlier
        taps = torch.empty(lookahead, 1, width).uniform_(-(kernel**-0.5), kernel**-0.5)
        self.ahead = nn.Parameter(taps) if lookahead else None

    def _over_time(self, gated: Tensor, visible: Tensor, past: Past | None) -> Tensor:
        length = gated.shape[1]
        if past:
            known = torch.cat([past.gated.to(gated.dtype), gated], 1)
            mixed = self.depthwise(known)[:, self.delay : self.delay + length]
            past.gated = known[:, length:]
        else:
            mixed = self.depthwise(F.pad(gated, (0, 0, self.delay, 0)))[:, :length]
        if self.ahead is None:
            return mixed
        for distance, tap in enumerate(self.ahead.to(mixed.dtype), 1):
            later = F.pad(gated, (0, 0, 0, distance))[:, distance:]
            if visible.ndim == 3:
                later = later * F.pad(visible, (0, distance)).diagonal(distance, 1, 2)[..., None]
            mixed = torch.addcmul(mixed, later, tap)
        return mixed


def _feed_forward(config: ConformerConfig) -> FeedForward:
    return FeedForward(config.width, config.feed_forward, config.dropout)


def _convolution(config: ConformerConfig) -> Convolution:
    if config.streaming:
        return CausalConvolution(config.width, config.kernel, config.chunks.lookahead)
    return Convolution(config.width, config.kernel)


class MixtureOfExperts(nn.Module):
    """Each frame goes to its likeliest experts. None has a capacity, so a frame's result depends on no other."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.chosen = config.experts_per_frame
        self.router = nn.Linear(config.width, config.experts, bias=False)
        self.experts = nn.ModuleList(_feed_forward(config) for _ in range(config.experts))

    def forward(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """-> the new states, and [rows] of the balancing loss."""
        logits = self.router(states)
        frames = states.flatten(0, 1)
        gates, choices = logits.float().softmax(-1).flatten(0, 1).topk(self.chosen)
        mixed = torch.zeros_like(frames)
        for number, expert in enumerate(self.experts):
            places, ranks = torch.where((choices == number) & mask.flatten()[:, None])
            if len(places):
                weighted = expert(frames[places]) * gates[places, ranks, None]
                mixed = mixed.index_add(0, places, weighted.to(mixed.dtype))
        return mixed.view_as(states), imbalance(logits, mask, self.chosen)


class EncoderBlock(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.first_feed_forward = _feed_forward(config) if config.macaron else None
        self.attention = SelfAttention(config.width, config.heads) if config.self_attention else None
        self.convolution = _convolution(config)
        self.second_feed_forward = MixtureOfExperts(config) if config.experts > 1 else _feed_forward(config)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, states: Tensor, angles: Tensor, mask: Tensor, dropped: bool, visible: Tensor, past: Past | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """-> the new states, and with experts [rows] of the balancing loss. `visible` is as for `attend`."""
        if dropped:  # still called, so that sharded ranks stay in step
            return states.clone(), None
        if self.first_feed_forward:
            states = states.add(self.dropout(self.first_feed_forward(states)), alpha=0.5)
        if self.attention and past and past.keys_and_values is not None:
            attended, past.keys_and_values = self.attention.after(past.keys_and_values, states, angles, visible)
            states = states + attended
        elif self.attention:
            states = states + self.dropout(self.attention(states, angles, visible))
        states = states + self.dropout(self.convolution(states, mask, visible, past))
        balance = None
        if isinstance(self.second_feed_forward, MixtureOfExperts):
            change, balance = self.second_feed_forward(states, mask)
        else:
            change = self.second_feed_forward(states)
        return self.norm(states.add(self.dropout(change), alpha=0.5)), balance


class ConformerEncoder(Encoder):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.config = config
        self.width = config.width
        self.skips_parameters = config.layer_drop > 0 or config.experts > 1
        if config.experts > 1:
            self.tracing_obstacle = "a mixture of experts cannot be traced"
        self.front_end = FilterbankFrontEnd(
            config.mel_bins,
            config.specaugment,
            config.normalise_each_bin,
            config.has_sherpas_features,
            config.streaming,
        )
        self.subsampling = DeepSubsampling(config) if config.deep_subsampling else Subsampling(config)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(deferrable(partial(EncoderBlock, config)) for _ in range(config.layers))

    def forward(self, batch: Batch) -> Encoded:
        return self._encode(batch)

    def _subsample(self, features: Tensor, frames: Tensor) -> Tensor:
        return self.subsampling(features, frames)

    def _visible(self, mask: Tensor, chunks: Tensor) -> Tensor:
        """What each frame may attend to, as for `attend`."""
        return mask

    def _encode(self, batch: Batch, chunks: Tensor | None = None) -> Encoded:
        """Encodes whole clips. For an encoder that streams, `chunks` is [rows]: the size of each clip's chunks."""
        config = self.config
        features = self.front_end(batch)
        frames = self.output_frames(batch.lengths)
        states = self._subsample(features.states, batch.on_device(features.lengths))
        states = self.dropout(states * self.subsampling.scale)
        mask = length_mask(batch.on_device(frames), states.shape[1])
        angles = rotary_angles(torch.arange(states.shape[1], device=states.device), config.width // config.heads)
        balances = []
        visible = mask
        if chunks is not None:
            visible = self._visible(mask, batch.on_device(chunks))
        for layer in self.layers:
            dropped = self.training and config.layer_drop > 0 and torch.rand(()).item() < config.layer_drop
            states, balance = layer(states, angles, mask, dropped, visible)
            if balance is not None:
                balances.append(balance / len(self.layers))
        if config.experts == 1:
            return Encoded(states, frames)
        total = sum(balances, features.states.new_zeros(len(states)))
        return Encoded(states, frames, {"balance": Term(total, config.balance_weight)})

    def output_frames(self, samples: Lengths) -> Lengths:
        return -(-self.front_end.frames(samples) // self.config.subsampling)

    def blocks(self) -> list[nn.Module]:
        return [self.subsampling, *self.layers]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        if self.config.experts > 1:
            return {"balance": self.output_frames(batch.lengths)}
        return {}

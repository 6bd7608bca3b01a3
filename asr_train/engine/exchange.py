"""Moves tensors between the ranks that hold their parts and the one rank that needs each whole."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from asr_train.engine.ranks import Ranks

Spans = list[range]  # for each rank, the places in a flattened tensor that it holds
Transfer = tuple[Any, Tensor, int]  # isend or irecv, the tensor, and the other rank


class Exchange:
    """All ranks must make the same calls, with the same `owners`. A call's transfers are started together."""

    def __init__(self, ranks: Ranks, shapes: Mapping[str, torch.Size], own: Mapping[str, range]) -> None:
        self.ranks = ranks
        self.shapes = shapes
        by_rank = ranks.gather(own)
        self.spans: dict[str, Spans] = {name: [each[name] for each in by_rank] for name in own}

    def collect(
        self, parts: Mapping[str, Tensor], owners: Mapping[str, int], into: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """From this rank's flat parts, the whole tensors that it owns. They are put `into` host tensors, if given."""
        me = self.ranks.rank
        device = self.ranks.device
        transfers: list[Transfer] = []
        wholes: dict[str, Tensor] = {}
        for name, owner in owners.items():
            part = parts[name]
            shape = self.shapes[name]
            if len(self.spans[name][owner]) == shape.numel():
                if owner == me:
                    wholes[name] = part.view(shape)
            elif owner != me:
                transfers.append((dist.isend, part.to(device), owner))
            else:
                if into and device.type == "cpu":
                    wholes[name] = into[name]
                else:
                    wholes[name] = part.new_empty(shape, device=device)
                pieces = [piece_of(wholes[name], span) for span in self.spans[name]]
                pieces[me].copy_(part)
                transfers += [(dist.irecv, piece, rank) for rank, piece in enumerate(pieces) if rank != me]
        _complete(transfers)
        if into is None:
            return {name: whole.to(device) for name, whole in wholes.items()}
        return {name: into[name].copy_(whole, non_blocking=True) for name, whole in wholes.items()}

    def distribute(self, wholes: Mapping[str, Tensor], owners: Mapping[str, int]) -> dict[str, Tensor]:
        """From the whole fp32 tensors that this rank owns, its flat part of every one."""
        replicated = {name: owner for name, owner in owners.items() if self._is_replicated(name)}
        sharded = {name: owner for name, owner in owners.items() if name not in replicated}
        parts = self._scatter(wholes, sharded) | self._broadcast(wholes, replicated)
        return {name: parts[name] for name in owners}

    def _is_replicated(self, name: str) -> bool:
        spans = self.spans[name]
        return len(spans) > 1 and len(set(spans)) == 1

    def _scatter(self, wholes: Mapping[str, Tensor], owners: Mapping[str, int]) -> dict[str, Tensor]:
        me = self.ranks.rank
        parts = {}
        transfers: list[Transfer] = []
        for name, owner in owners.items():
            spans = self.spans[name]
            if owner == me:
                pieces = [piece_of(wholes[name], span) for span in spans]
                parts[name] = pieces[me]
                transfers += [(dist.isend, piece, rank) for rank, piece in enumerate(pieces) if rank != me]
            else:
                parts[name] = torch.empty(len(spans[me]), device=self.ranks.device)
                transfers.append((dist.irecv, parts[name], owner))
        _complete(transfers)
        return parts

    def _broadcast(self, wholes: Mapping[str, Tensor], owners: Mapping[str, int]) -> dict[str, Tensor]:
        """Each owner sends all of its tensors in one buffer."""
        parts: dict[str, Tensor] = {}
        requests: list[Any] = []
        for sender in sorted(set(owners.values())):
            names = [name for name, owner in owners.items() if owner == sender]
            sizes = [self.shapes[name].numel() for name in names]
            if sender == self.ranks.rank:
                buffer = torch.cat([wholes[name].flatten() for name in names])
            else:
                buffer = torch.empty(sum(sizes), device=self.ranks.device)
            requests.append(dist.broadcast(buffer, sender, async_op=True))
            parts.update(zip(names, buffer.split(sizes), strict=True))
        for request in requests:
            request.wait()
        return parts


def piece_of(whole: Tensor, span: range) -> Tensor:
    """A view, if the tensor is contiguous."""
    return whole.flatten()[span.start : span.stop]


def _complete(transfers: list[Transfer]) -> None:
    operations = [dist.P2POp(direction, tensor, peer) for direction, tensor, peer in transfers if tensor.numel()]
    if not operations:
        return
    for request in dist.batch_isend_irecv(operations):
        request.wait()


def equal_span(size: int, ranks: Ranks, unit: int = 1) -> range:
    """This rank's part of `size` units, where all parts are equal but the last ones, which may be short or empty."""
    each = -(-size // ranks.count)
    return range(min(ranks.rank * each, size) * unit, min((ranks.rank + 1) * each, size) * unit)

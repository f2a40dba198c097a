"""The keys and values of what a model has read, so that it can go on without reading that again.

Each row is one conversation. Every generated token counts as text. Attention here needs no compiling, and holds the
scores of one tile of queries at a time. Shapes: B rows, T places in a row, n new tokens.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neo_train.data.collate import collate
from neo_train.data.serialize import Sample
from neo_train.model.modular.connectors import Sight
from neo_train.model.neo import Neo

TILE = {"cpu": 192, "cuda": 2048}  # queries
SPARE_PLACES = 128


class Mark(NamedTuple):
    """Where each row stands. Setting a cache back to an earlier mark forgets all that came after it."""

    lengths: Tensor  # [B] on the host
    next_t: Tensor  # [B] on the host
    sight: Sight | None = None  # of each row's last token


class Cache:
    def __init__(self, model: Neo, rows: int) -> None:
        self.model, self.mark = model, Mark(torch.zeros(rows, dtype=torch.long), torch.zeros(rows, dtype=torch.long))
        self.layers = [_Layer() for _ in model.blocks]

    @torch.no_grad()
    def read(self, samples: Sequence[Sample]) -> Tensor:
        """Add a sample to the end of each row, all in one pack. Returns the [B, vocabulary] logits that follow."""
        model, (lengths, next_t, earlier) = self.model, self.mark
        sizes = torch.tensor([len(sample.ids) for sample in samples])
        batch, last = model.masked(collate(samples, int(sizes.sum()))), sizes.cumsum(0) - 1
        batch.thw[0] += next_t.repeat_interleave(sizes)
        key_stop = batch.key_stop - batch.key_start + lengths.repeat_interleave(sizes)
        sight = model.vision_model.sight(batch)
        sight = sight.after(earlier, sizes) if sight and earlier else sight
        mark = Mark(lengths + sizes, batch.thw[0, last] + 1, sight.of(last) if sight else None)
        attends = [partial(layer.read, lengths.tolist(), sizes.tolist(), key_stop) for layer in self.layers]
        batch = batch.to(model.device)
        hidden = model.decode(model.embed(batch), batch.thw, attends, sight)[last]
        self.mark = mark
        return model.head(model.final_norm(hidden))

    @torch.no_grad()
    def step(self, ids: Tensor) -> Tensor:
        """Add one token to each row. Returns the [B, vocabulary] logits that follow."""
        model, (lengths, next_t, sight) = self.model, self.mark
        place, thw = lengths.to(model.device), F.pad(next_t[None], (0, 0, 0, 2)).to(model.device)
        visible = torch.arange(int(lengths.max()) + 1, device=model.device) <= place[:, None, None, None]
        attends = [partial(layer.step, place, visible) for layer in self.layers]
        hidden = model.decode(model.embed_text(ids), thw, attends, sight)
        self.mark = Mark(lengths + 1, next_t + 1, sight)
        return model.head(model.final_norm(hidden))

    def keep(self, rows: list[int]) -> None:
        """A row that is named twice is copied."""
        lengths, next_t, sight = self.mark
        self.mark = Mark(lengths[rows], next_t[rows], sight.of(rows) if sight else None)
        for layer in self.layers:
            layer.held = [x[rows] for x in layer.held]


class _Layer:
    def __init__(self) -> None:
        self.held: list[Tensor] = []  # keys [B, G, T, 2D] and values [B, G, T, D]

    def read(self, lengths: list[int], sizes: list[int], key_stop: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._with_room(len(sizes), max(map(sum, zip(lengths, sizes, strict=True))), k, v)
        out, tile = q.new_empty(*q.shape[:2], v.shape[-1]), TILE[q.device.type]
        device_stop = (
            key_stop.to(q.device, non_blocking=True).repeat_interleave(q.shape[1] // k.shape[1]).view(len(q), -1)
        )
        for row, (length, size, stop) in enumerate(zip(lengths, sizes, accumulate(sizes), strict=True)):
            for held, new in ((keys, k), (values, v)):
                held[row, :, length : length + size] = new[stop - size : stop].transpose(0, 1)
            for first in range(stop - size, stop, tile):
                queries = slice(first, min(first + tile, stop))
                seen = int(key_stop[queries.stop - 1])
                visible = torch.arange(seen, device=q.device) < device_stop[queries].view(-1, 1)
                out[queries] = _attend(
                    q[None, queries], keys[None, row, :, :seen], values[None, row, :, :seen], visible
                )[0]
        return out

    def step(self, place: Tensor, visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        row, seen = torch.arange(len(place), device=place.device), visible.shape[-1]
        keys, values = self._with_room(len(place), seen, k, v)
        keys[row, :, place], values[row, :, place] = k, v
        return _attend(q[:, None], keys[:, :, :seen], values[:, :, :seen], visible)[:, 0]

    def _with_room(self, rows: int, places: int, k: Tensor, v: Tensor) -> list[Tensor]:
        if not self.held:
            self.held = [x.new_zeros(rows, x.shape[1], places + SPARE_PLACES, x.shape[2]) for x in (k, v)]
        elif (lacking := places - self.held[0].shape[2]) > 0:
            self.held = [F.pad(x, (0, 0, 0, lacking + places // 4 + SPARE_PLACES)) for x in self.held]
        return self.held


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """[B, n, H, 2D] -> [B, n, H, D]. The query heads of a group stand in as more queries of its one key head."""
    grouped, scale = q.unflatten(2, (keys.shape[1], -1)).transpose(1, 2).flatten(2, 3), values.shape[-1] ** -0.5
    if q.is_cuda:
        out = F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
    else:  # for narrower values, that function would copy all keys at each call
        scores = (grouped.float() * scale) @ keys.float().mT
        out = scores.masked_fill_(~visible, -torch.inf).softmax(-1) @ values.float()
    return out.to(q.dtype).unflatten(2, (q.shape[1], -1)).transpose(1, 2).flatten(2, 3)

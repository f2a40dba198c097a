"""Pixels to tokens: Conv2(Rope2D(GELU(Conv1(image)))).

Each kernel equals its stride, so a token depends on its own 32x32 block alone, and both convolutions are
matrix products over the blocks of all pictures at once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from neo_train.batch import Batch
from neo_train.model.architecture import Architecture
from neo_train.model.compiling import compiled_for_any_rows
from neo_train.model.ops import angles, linear, rotate

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class PatchEmbedder(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, arch.patch_channels, kernel_size=16, stride=16)
        self.dense_embedding = nn.Conv2d(arch.patch_channels, arch.hidden_size, kernel_size=2, stride=2)
        self.theta = arch.rope_theta_vision

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor, recompute: bool = False) -> Tensor:
        """uint8 [V, 32, 32, 3], and each block's [V] row and column in its picture -> [V, E]."""
        if recompute and torch.is_grad_enabled():
            return checkpoint(self._embed, pixels, rows, columns, use_reentrant=False, preserve_rng_state=False)
        return self._embed(pixels, rows, columns)

    def _embed(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        first, second = self.patch_embedding, self.dense_embedding
        assert first.bias is not None and second.bias is not None
        dtype, channels = first.weight.dtype, first.out_channels

        # The weights are reordered to suit the pixels, which are many more: [V, 2, 2, (y, x, colour)].
        patches = pixels.flatten(2).unflatten(2, (2, 48)).unflatten(1, (2, 16)).transpose(2, 3).flatten(3)
        colour = torch.arange(patches.shape[-1], device=pixels.device) % 3
        mean, std = (torch.where(colour == 0, r, torch.where(colour == 1, g, b)) for r, g, b in (MEAN, STD))
        patches = patches.float().sub_(255 * mean).div_(255 * std).to(dtype)
        features = F.gelu(linear(patches, _channels_last(first)).float() + first.bias)  # [V, 2, 2, C]

        within = torch.arange(2, device=pixels.device)
        patch_row = 2 * rows[:, None, None] + within[:, None]
        patch_column = 2 * columns[:, None, None] + within
        place = torch.stack(torch.broadcast_tensors(patch_column, patch_row), dim=-1)
        angle = angles(place, channels // 2, self.theta).flatten(3)  # [V, 2, 2, C / 2]
        pairs = rotate(features[..., 0::2], features[..., 1::2], angle.cos(), angle.sin())
        features = torch.stack(pairs, dim=-1).to(dtype).flatten(1)

        return linear(features, _channels_last(second)) + second.bias


class NativeVision(nn.Module):
    """The decoder's vision side. `ModularVision` is the other kind."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.embeddings, self.recompute = PatchEmbedder(arch), False

    def embed(self, text: Tensor, batch: Batch) -> Tensor:
        rows, columns = (place.index_select(0, batch.visual_rows) for place in batch.thw[1:])
        visual = self.embeddings(batch.pixels, rows, columns, recompute=self.recompute)
        return text.index_copy(0, batch.visual_rows, visual)

    def sight(self, batch: Batch) -> None:
        """Pictures enter only as tokens."""

    def fuse(self) -> None:
        self.embeddings.forward = compiled_for_any_rows(self.embeddings.forward)  # type: ignore[method-assign]

    def flops(self) -> tuple[int, int]:
        """Of forward and backward, for each token and for each visual one. Pixels need no gradient."""
        first, second = self.embeddings.patch_embedding.weight, self.embeddings.dense_embedding.weight
        return 0, 4 * first.numel() * (2 + 2 * first.requires_grad) + second.numel() * (2 + 4 * second.requires_grad)


def _channels_last(convolution: nn.Conv2d) -> Tensor:
    return convolution.weight.permute(0, 2, 3, 1).flatten(1)

"""The packing collator: samples end to end in one `Batch` of fixed length."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neo_train.batch import PADDING, Batch, positions
from neo_train.config import TOKEN_SIDE, Weighting
from neo_train.data.serialize import Sample

EXPONENT = {Weighting.token: 0.0, Weighting.sqrt: -0.5, Weighting.sample: -1.0}


def collate(samples: Sequence[Sample], length: int, weighting: Weighting = Weighting.token) -> Batch:
    """With no samples the batch is all padding, which an idle rank runs at no weight."""
    input_ids, number = np.zeros(length, np.int64), np.full(length, PADDING)
    supervised, visual = np.zeros(length, bool), np.zeros(length, bool)
    stop = 0
    for i, sample in enumerate(samples):
        rows = slice(stop, stop := stop + len(sample.ids))
        input_ids[rows], number[rows] = sample.ids, i
        supervised[rows], visual[rows] = sample.supervised, sample.visual

    pictures = [picture for sample in samples for picture in sample.pictures]
    if pictures and pictures[0].ndim == 4:  # a modular design's tokens take their places as text does
        pixels, places = torch.cat(pictures), positions(number, np.zeros_like(visual), np.zeros((0, 2), np.int64))
    else:
        grids = np.array([picture.shape[:2] for picture in pictures], np.int64).reshape(-1, 2) // TOKEN_SIDE
        pixels = torch.empty(int(visual.sum()), TOKEN_SIDE, TOKEN_SIDE, 3, dtype=torch.uint8)
        for picture, blocks in zip(pictures, pixels.split(grids.prod(1).tolist()) if pictures else (), strict=True):
            _write_blocks(picture, blocks)
        places = positions(number, visual, grids)

    targets = np.flatnonzero(supervised)
    target_samples = number[targets]
    arrays = {
        "input_ids": input_ids,
        **places,
        "visual_rows": np.flatnonzero(visual),
        "target_rows": targets - 1,
        "targets": input_ids[targets],
        "target_samples": target_samples,
        "weights": (np.bincount(target_samples)[target_samples] ** EXPONENT[weighting]).astype(np.float32),
    }
    return Batch(pixels=pixels, **{name: torch.from_numpy(array) for name, array in arrays.items()})


def _write_blocks(picture: Tensor, out: Tensor) -> None:
    """Copy [height, width, 3] into `out` [tokens, 32, 32, 3], in row-major order."""
    rows, columns = picture.shape[0] // TOKEN_SIDE, picture.shape[1] // TOKEN_SIDE
    blocks = picture.numpy().reshape(rows, TOKEN_SIDE, columns, TOKEN_SIDE * 3).swapaxes(1, 2)
    out.numpy().reshape(blocks.shape)[:] = blocks

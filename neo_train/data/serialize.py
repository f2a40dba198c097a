"""From a record and its layout to a `Sample`: token ids and resized pictures."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neo_train.config import VideoDecoder
from neo_train.data import images, video
from neo_train.data.layout import IMG_TAGS, Layout, Placement
from neo_train.data.record import Kind, Media, Record
from neo_train.data.template import elements, frame_stamp, tokenized, video_prefix
from neo_train.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sample:
    """N tokens."""

    ids: np.ndarray  # [N]
    supervised: np.ndarray  # [N] bool
    visual: np.ndarray  # [N] bool
    pictures: list[Tensor]  # uint8 [height, width, 3] each, or for a modular design [views, side, side, 3]

    def prompt(self) -> "Sample":
        """All that precedes the last answer."""
        return self.split(np.flatnonzero(~self.supervised)[-1] + 1)[0]

    def split(self, tokens: int) -> tuple["Sample", "Sample"]:
        """The first tokens, which must not end inside a picture, and the rest."""
        count = int((self.visual[:tokens] & ~np.append(False, self.visual)[:tokens]).sum())
        return (
            Sample(self.ids[:tokens], self.supervised[:tokens], self.visual[:tokens], self.pictures[:count]),
            Sample(self.ids[tokens:], self.supervised[tokens:], self.visual[tokens:], self.pictures[count:]),
        )


class _Picture(NamedTuple):
    tokens: int
    pixels: "Tensor | partial[Tensor]"  # an image waits, since a piece of a document needs only its own


Element = str | int | _Picture  # text, a control token or a picture


def serialize(
    record: Record,
    layout: Layout,
    tokenizer: Tokenizer,
    end_of_text: bool = False,
    decoder: VideoDecoder = VideoDecoder.pyav,
) -> Sample:
    placements = iter(layout.placements)
    row: list[tuple[Element, bool]] = []
    for element, flag in elements(record, tokenizer, tokenizer.end_of_text if end_of_text else tokenizer.turn_end):
        if isinstance(element, Media):
            row += ((part, False) for part in _expanded(element, next(placements), decoder))
        else:
            row.append((element, flag))
    return assemble(row, tokenizer, *layout.span or ())


def assemble(row: list[tuple[Element, bool]], tokenizer: Tokenizer, first: int = 0, stop: int = sys.maxsize) -> Sample:
    """The tokens from `first` to `stop` of elements that each say whether they are supervised."""
    ids: list[int] = []
    supervised: list[bool] = []
    pictures = []
    for run, flag in tokenized(row, tokenizer):
        if isinstance(run, _Picture):
            if first <= len(ids) and len(ids) + run.tokens + IMG_TAGS <= stop:
                pictures.append(run.pixels if isinstance(run.pixels, Tensor) else run.pixels())
            run = [tokenizer.image_start, *[tokenizer.image_context] * run.tokens, tokenizer.image_end]
        ids += run
        supervised += [flag] * len(run)
    supervised[first] = False  # nothing precedes it
    array = np.array(ids[first:stop])
    return Sample(array, np.array(supervised[first:stop]), array == tokenizer.image_context, pictures)


def frame_elements(frame: np.ndarray, place: Placement, time_s: float | None = None) -> list[Element]:
    """A video frame's line."""
    stamp = [] if time_s is None else [frame_stamp(time_s)]
    return [*stamp, _Picture(place.frame_tokens, _sized(frame, place)), "\n"]


def _expanded(media: Media, place: Placement, decoder: VideoDecoder) -> Iterator[Element]:
    if media.kind == Kind.image:
        yield _Picture(place.frame_tokens, partial(lambda: _sized(images.decode(media.files[0]), place)))
    elif media.kind == Kind.frames:
        for number in video.evenly_spaced(np.arange(len(media.files)), len(media.files), place.frames):
            yield from frame_elements(images.decode(media.files[number]), place)
    else:
        yield video_prefix(place.duration_ms / 1000, place.frames)
        for time_s, frame in video.sample(media.files[0], place.frames, decoder):
            yield from frame_elements(frame, place, time_s)


def _sized(picture: np.ndarray, place: Placement) -> Tensor:
    resized = images.resize(picture, place.height, place.width)
    if not place.views:
        return resized
    side = place.views.side
    tiles = resized.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(0, 1)
    return tiles if len(tiles) == 1 else torch.cat([images.resize(picture, side, side)[None], tiles])

"""The one length function: from a sample's metadata to the size of each picture and its length in tokens.

The schedule packs by this length and the loader builds to it. It is exact for text and images, and a few tokens
above the truth for each video, so a pack never overflows.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from neo_train.batch import attended_pairs
from neo_train.config import TOKEN_SIDE, MediaLimits, Views
from neo_train.data import images, video
from neo_train.data.images import resized_size
from neo_train.data.record import Kind, Media, Record, Shape
from neo_train.data.template import VideoText, count_text
from neo_train.data.tokenizer import Tokenizer
from neo_train.errors import BadSample

IMG_TAGS = 2  # <img> and </img>


class Outline(NamedTuple):
    """All that the length of a sample depends on."""

    text_tokens: int
    shapes: Sequence[Shape]
    text_before: Sequence[int]  # for each shape
    is_document: bool
    copies: int = 1  # of its media: a preference pair is two samples


class Placement(NamedTuple):
    """How one image or video enters the model."""

    height: int
    width: int
    frames: int
    duration_ms: int
    views: Views | None = None  # of a modular design; height and width are then whole tiles

    @property
    def frame_tokens(self) -> int:
        if self.views:
            tiles = self.height * self.width // self.views.side**2
            return (tiles + (tiles > 1)) * self.views.tokens
        return self.height * self.width // TOKEN_SIDE**2


class Layout(NamedTuple):
    placements: Sequence[Placement]
    tokens: int
    shrunk: bool = False  # to fit the context, beyond what the pixel limits ask
    span: tuple[int, int] | None = None  # the tokens of a split document that this piece holds
    copies: int = 1

    @property
    def pairs(self) -> int:
        pictures = (
            [] if self.span else [p.frame_tokens for p in self.placements if not p.views for _ in range(p.frames)]
        )
        return self.copies * attended_pairs(self.tokens // self.copies, pictures)


def probe(media: Media) -> Shape:
    if media.kind == Kind.video:
        return video.probe(media.files[0])
    first, *others = map(images.probe, media.files)
    if any(other != first for other in others):
        raise BadSample(f"the frames that go with {media.files[0].name} differ in size")
    return first._replace(kind=media.kind, frames=len(media.files))


def outline_of(record: Record, tokenizer: Tokenizer) -> Outline:
    """For a record that has no index."""
    text_tokens, text_before = count_text(record, tokenizer)
    return Outline(
        text_tokens, [probe(media) for media in record.media], text_before, record.is_document, len(record.branches)
    )


def lay_out(
    outline: Outline, limits: MediaLimits, context: int, text: VideoText, views: Views | None = None
) -> list[Layout]:
    """One layout, or one for each piece of a long document.

    A conversation that is too long first has its largest pictures shrunk, down to `min_pixels`, and then takes
    fewer frames. Text is never cut, and neither is a picture.
    """

    def attempt(max_pixels: int, max_frames: int) -> Layout:
        placements = _place(outline.shapes, limits, max_pixels, max_frames, views)
        media_tokens = sum(_tokens(shape, p, text) for shape, p in zip(outline.shapes, placements, strict=True))
        return Layout(placements, outline.text_tokens + outline.copies * media_tokens, copies=outline.copies)

    def with_picture_tokens(most: int) -> Layout:
        return attempt(most * TOKEN_SIDE**2, limits.max_frames)

    if limits.max_frames == 0 and any(shape.kind != Kind.image for shape in outline.shapes):
        raise BadSample("it has a video, and data.max_frames is 0")
    natural = attempt(limits.max_pixels, limits.max_frames)
    if natural.tokens <= context:
        return [natural]
    if outline.is_document:
        return _split(outline, with_picture_tokens(max(1, context - IMG_TAGS - 1)), context)

    if attempt(0, limits.max_frames).tokens <= context:
        choices, choose = range(limits.max_pixels // TOKEN_SIDE**2 + 1), with_picture_tokens
    else:
        choices, choose = range(1, max(1, limits.max_frames) + 1), partial(attempt, 0)
    if not (fitting := bisect_right(choices, context, key=lambda choice: choose(choice).tokens)):
        least = attempt(0, 1).tokens
        raise BadSample(f"it needs {least} tokens with its pictures at their smallest; the context is {context}")
    return [choose(choices[fitting - 1])._replace(shrunk=True)]


def place_frame(height: int, width: int, limits: MediaLimits, views: Views | None) -> Placement:
    """For a frame of a video whose length is not known."""
    return _place([Shape(Kind.frames, height, width)], limits, limits.max_pixels, 1, views)[0]


def _place(
    shapes: Sequence[Shape], limits: MediaLimits, max_pixels: int, max_frames: int, views: Views | None
) -> list[Placement]:
    frames = [min(shape.frames, max_frames or 1, _wanted_frames(shape, limits.fps)) for shape in shapes]
    pictures = sum(frames)
    cap = max(limits.min_pixels, min(max_pixels, limits.max_pixels, 2 * limits.max_pixels // max(1, pictures)))
    placements = []
    for shape, count in zip(shapes, frames, strict=True):
        most = cap if shape.kind == Kind.image else min(cap, limits.max_frame_pixels)
        size = resized_size(shape.height, shape.width, min(limits.min_pixels, most), most)
        if views:  # as many tiles as the limits leave pixels for, and one for a frame
            tiles = views.tiles if shape.kind == Kind.image and cap > limits.min_pixels else 1
            sides = min(size[0], shape.height), min(size[1], shape.width)
            rows, columns = (min(tiles, math.ceil(side / views.side)) for side in sides)
            size = rows * views.side, columns * views.side
        placements.append(Placement(*size, count, shape.duration_ms, views))
    return placements


def _wanted_frames(shape: Shape, fps: float) -> int:
    return max(1, math.floor(shape.duration_ms * fps / 1000 + 0.5)) if shape.kind == Kind.video else shape.frames


def _tokens(shape: Shape, placement: Placement, text: VideoText) -> int:
    picture = placement.frame_tokens + IMG_TAGS
    if shape.kind == Kind.image:
        return picture
    if shape.kind == Kind.frames:
        return placement.frames * (picture + text.newline_tokens)
    third_digit = shape.duration_ms >= 100 * 60_000 - 5  # in the minutes
    return text.prefix_tokens + third_digit + placement.frames * (picture + text.stamp_tokens + third_digit)


def _split(outline: Outline, whole: Layout, context: int) -> list[Layout]:
    """Pieces overlap by one token, because the first token of a piece is never a target."""
    pictures, shift = [], 0
    for before, placement in zip(outline.text_before, whole.placements, strict=True):
        pictures.append((before + shift, before + shift + placement.frame_tokens + IMG_TAGS))
        shift += placement.frame_tokens + IMG_TAGS
    pieces, first, done = [], 0, 0
    while done < whole.tokens:
        stop = min(first + context, whole.tokens)
        stop = next((start for start, end in pictures if start < stop < end), stop)
        if stop <= done:
            raise BadSample(f"one of its images does not fit the context of {context} tokens")
        pieces.append(whole._replace(tokens=stop - first, span=(first, stop)))
        first, done = stop - 1, stop
    return pieces

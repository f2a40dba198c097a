"""The demo's data: drawn shapes as PNG and MP4 files, with questions about them.

An image is 32x32 noisy grey with one coloured shape. `compare` and `motion` cannot be answered from one picture:
either image of a pair is as likely under both answers, and each clip also appears reversed.
"""

import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.random import Generator
from PIL import Image

from neo_train.data.index import build_index
from neo_train.data.record import File, Kind, Media, Record, Role, Turn
from neo_train.data.shards import write_shard
from neo_train.data.tokenizer import Tokenizer

SIDE = 32
COLORS = {"red": (0.9, 0.1, 0.1), "green": (0.1, 0.9, 0.1), "blue": (0.1, 0.1, 0.9)}
SHAPES = ("circle", "square", "triangle")
FRAMES, FPS, SPEED = 3, 2, 5  # pixels a frame
QUESTIONS = {
    "color": "What color is it?",
    "shape": "What shape is it?",
    "side": "Which side is it on?",
    "compare": "Are the colors the same?",
    "motion": "Which way does it move?",
}


class Figure(NamedTuple):
    color: str
    shape: str
    side: str
    x: float
    y: float
    radius: float

    @classmethod
    def random(cls, rng: Generator) -> "Figure":
        side = rng.integers(2)
        x, y = 8 + 16 * side + rng.integers(-3, 4), 16 + rng.integers(-6, 7)
        color, shape = list(COLORS)[rng.integers(3)], SHAPES[rng.integers(3)]
        return cls(color, shape, ("left", "right")[side], float(x), float(y), float(rng.integers(4, 7)))

    @property
    def caption(self) -> str:
        return f"a {self.color} {self.shape} on the {self.side}"

    def pixels(self, rng: Generator) -> np.ndarray:
        dy, dx = np.ogrid[-self.y : SIDE - self.y, -self.x : SIDE - self.x]
        dy, dx = dy[:SIDE], dx[:, :SIDE]
        inside = {
            "circle": dx**2 + dy**2 <= self.radius**2,
            "square": np.maximum(abs(dx), abs(dy)) <= self.radius,
            "triangle": (dy <= self.radius) & (2 * abs(dx) <= dy + self.radius),
        }[self.shape]
        picture = np.where(inside[..., None], COLORS[self.color], 0.1) + rng.normal(0, 0.05, (SIDE, SIDE, 3))
        return (picture.clip(0, 1) * 255).round().astype(np.uint8)

    def image(self, rng: Generator) -> Media:
        return as_image(self.pixels(rng))


def as_image(pixels: np.ndarray) -> Media:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return Media(Kind.image, (File.of("image.png", file.getvalue()),))


def encode_video(frames: list[np.ndarray]) -> Media:
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", FPS, options={"preset": "ultrafast", "crf": "18", "threads": "1"})
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in frames), None]:
            container.mux(stream.encode(frame))
    return Media(Kind.video, (File.of("clip.mp4", file.getvalue()),))


def dialogue(name: str, context: list[Media | str], *pairs: tuple[str, str]) -> Record:
    turns: list[Turn] = []
    for question, answer in pairs:
        shown = [part for item in context for part in (item, "\n")] if not turns else []
        turns += [Turn(Role.user, (*shown, question)), Turn(Role.assistant, (answer,))]
    return Record(name, tuple(turns))


def _asked(figure: Figure, rng: Generator) -> list[tuple[str, str]]:
    return [(QUESTIONS[task], getattr(figure, task)) for task in rng.permutation(["color", "shape", "side"])]


def captions(rng: Generator) -> Iterator[Record]:
    figure = Figure.random(rng)
    yield Record("caption", (Turn(Role.user, (figure.image(rng),)), Turn(Role.caption, (figure.caption,))))


def albums(rng: Generator) -> Iterator[Record]:
    """An interleaved document, which costs the fewest tokens for each picture."""
    figures = [Figure.random(rng) for _ in range(6)]
    parts = (part for figure in figures for part in (figure.image(rng), f"{figure.side} {figure.shape} {figure.color}"))
    yield Record("album", (Turn(Role.document, tuple(parts)),))


def text(rng: Generator) -> Iterator[Record]:
    figure = Figure.random(rng)
    yield dialogue("text", [figure.caption], *_asked(figure, rng))


def image(rng: Generator) -> Iterator[Record]:
    figure = Figure.random(rng)
    yield dialogue("image", [figure.image(rng)], *_asked(figure, rng))


def one_question(task: str) -> Callable[[Generator], Iterator[Record]]:
    def draw(rng: Generator) -> Iterator[Record]:
        figure = Figure.random(rng)
        yield dialogue(task, [figure.image(rng)], (QUESTIONS[task], getattr(figure, task)))

    return draw


def compare(rng: Generator) -> Iterator[Record]:
    first = Figure.random(rng)
    other_colors = [color for color in COLORS if color != first.color]
    shown = first.image(rng)
    for answer, color in (("yes", first.color), ("no", other_colors[rng.integers(2)])):
        second = Figure.random(rng)._replace(color=color)
        yield dialogue("compare", [shown, second.image(rng)], (QUESTIONS["compare"], answer))


def motion(rng: Generator) -> Iterator[Record]:
    figure, middle = Figure.random(rng), float(rng.integers(10, SIDE - 9))
    frames = [figure._replace(x=middle + SPEED * (frame - FRAMES // 2)).pixels(rng) for frame in range(FRAMES)]
    for answer, clip in (("right", frames), ("left", frames[::-1])):
        yield dialogue("motion", [encode_video(clip)], (QUESTIONS["motion"], answer))


KINDS = {
    **{kind.__name__: kind for kind in (captions, albums, text, image, compare, motion)},
    **{task: one_question(task) for task in ("color", "shape", "side")},
}


def records(kind: str, count: int, seed: list[int]) -> Iterator[Record]:
    rng = np.random.default_rng(seed)
    endless = (record for _ in range(count) for record in KINDS[kind](rng))
    for number, record in enumerate(islice(endless, count)):
        yield Record(f"{kind}-{seed[-1]}-{number}", record.turns)


def draw_shard(tokenizer: Tokenizer, path: Path, kind: str, count: int, seed: list[int]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_shard(path, ((record.id, record) for record in records(kind, count, seed)))
    build_index(str(path), tokenizer)

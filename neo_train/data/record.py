"""`Record`: one sample, whatever file it came from.

Media stand among the text as parts of their own, so no text, whatever it spells, can turn into a picture.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

from neo_train.errors import BadSample

MAX_RECORD_BYTES = 2**31
MAX_TEXT_CHARACTERS = 4_000_000
MAX_PIXELS = 250_000_000
MAX_VIDEO_S = 12 * 3600


class Role(StrEnum):
    system = auto()
    user = auto()
    assistant = auto()
    caption = auto()  # an answer whose question is its source's prompt
    document = auto()  # plain or interleaved text, with no chat template


class Kind(IntEnum):
    image = 0
    video = 1
    frames = 2  # a video given as pictures, which have no times


class File(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]

    @classmethod
    def of(cls, name: str, content: bytes) -> "File":
        return cls(name, len(content), lambda: content)


@dataclass(frozen=True)
class Media:
    kind: Kind
    files: tuple[File, ...]


class Shape(NamedTuple):
    """What the index knows of an image or video, upright as a viewer shows it."""

    kind: int
    height: int
    width: int
    frames: int = 1
    duration_ms: int = 0


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[str | Media, ...]
    trained: bool = True  # false for an answer that is only context


@dataclass(frozen=True)
class Record:
    id: str
    turns: tuple[Turn, ...]
    rejected: str | None = None  # in a preference pair: a worse answer than the last turn's

    @property
    def branches(self) -> list["Record"]:
        """Itself, or a pair's chosen and rejected conversations. In those, only the last answer is supervised."""
        if self.rejected is None:
            return [self]
        context = [replace(turn, trained=False) for turn in self.turns[:-1]]
        return [Record(self.id, (*context, last)) for last in (self.turns[-1], Turn(Role.assistant, (self.rejected,)))]

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    @property
    def is_caption(self) -> bool:
        return self.turns[-1].role == Role.caption

    @property
    def is_document(self) -> bool:
        return self.turns[-1].role == Role.document

    def asking(self, prompt: str) -> "Record":
        """A caption as a conversation that asks `prompt`. Other records stay as they are."""
        if not self.is_caption:
            return self
        question, caption = self.turns
        turns = replace(question, parts=(*question.parts, "\n" + prompt)), replace(caption, role=Role.assistant)
        return replace(self, turns=turns)


def check_size(name: str, height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise BadSample(f"{name} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")

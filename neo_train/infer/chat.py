"""The Python API: questions in, answers out, one at a time, in a batch or as a conversation."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from neo_train.data.record import Record, Role, Turn
from neo_train.data.serialize import Sample
from neo_train.errors import BadSample, UserError
from neo_train.infer.cache import Cache
from neo_train.infer.checkpoint import Description, load_model
from neo_train.infer.generate import Sampling, generate, new_tokens
from neo_train.infer.inputs import CONTEXT, samples_of
from neo_train.infer.questions import Picture, Question, Video
from neo_train.model.neo import Neo

T = TypeVar("T")
GREEDY = Sampling()
BATCH_ROWS = 64
DECODING_THREADS = 4


class Reply(NamedTuple):
    text: str
    token_ids: list[int]


class Chat:
    def __init__(self, model: Neo, description: Description, system: str = "") -> None:
        self.model, self.description, self.tokenizer, self.system = model, description, description.tokenizer, system

    @classmethod
    def load(cls, checkpoint: str | os.PathLike, system: str = "") -> "Chat":
        """A folder or hub id: in bf16 on a GPU if there is one, and otherwise in fp32."""
        return cls(*load_model(str(checkpoint)), system)

    def ask(
        self, prompt: str, images: Sequence[Picture] = (), videos: Sequence[Video] = (), sampling: Sampling = GREEDY
    ) -> Reply:
        return self.ask_all([Question(prompt, images, videos)], sampling)[0]

    def stream(
        self, prompt: str, images: Sequence[Picture] = (), videos: Sequence[Video] = (), sampling: Sampling = GREEDY
    ) -> Iterator[str]:
        """The answer's text, piece by piece."""
        return Conversation(self).stream(prompt, images, videos, sampling)

    def ask_all(self, questions: Iterable[Question], sampling: Sampling = GREEDY) -> list[Reply]:
        """Any number of questions, of any lengths. They run in batches, in which a repeated picture is read once."""
        with asking():
            prompts = ((None, prompt.result()) for prompt in self.prompts(map(Question.record, questions)))
            return [reply for batch in self.in_batches(prompts, sampling) for _, reply in batch]

    def in_batches(self, prompts: Iterable[tuple[T, Sample]], sampling: Sampling) -> Iterator[list[tuple[T, Reply]]]:
        """Each prompt's label comes back with its reply."""
        for batch in _batches(prompts, sampling.max_new_tokens):
            answers = generate(self.model, [prompt for _, prompt in batch], sampling, self.tokenizer.stop_ids)
            yield [(label, self.reply(ids)) for (label, _), ids in zip(batch, answers, strict=True)]
            if sampling.seed is not None:
                sampling = replace(sampling, seed=sampling.seed + len(batch))

    def prompt(self, record: Record) -> Sample:
        """All that precedes the record's last answer."""
        return samples_of(self.with_system(record), self.description)[0].prompt()

    def prompts(self, records: Iterable[Record]) -> Iterator[Future[Sample]]:
        """Their media are decoded ahead, in threads."""
        with ThreadPoolExecutor(DECODING_THREADS) as threads:
            ahead: deque[Future[Sample]] = deque()
            for record in records:
                ahead.append(threads.submit(self.prompt, record))
                if len(ahead) > 2 * DECODING_THREADS:
                    yield ahead.popleft()
            yield from ahead

    def with_system(self, record: Record) -> Record:
        if not self.system or record.turns[0].role == Role.system:
            return record
        return replace(record, turns=(Turn(Role.system, (self.system,)), *record.turns))

    def reply(self, ids: list[int]) -> Reply:
        return Reply(self.tokenizer.decode(ids), ids)


class Conversation:
    """Each question follows the ones before and their answers, which are not read again."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.turns: tuple[Turn, ...] = ()
        self.replies: list[Reply] = []
        self._cache = Cache(chat.model, 1)
        self._mark = self._empty = self._cache.mark
        self._read = np.zeros(0, np.int64)

    def ask(
        self, prompt: str, images: Sequence[Picture] = (), videos: Sequence[Video] = (), sampling: Sampling = GREEDY
    ) -> Reply:
        list(self.stream(prompt, images, videos, sampling))
        return self.replies[-1]

    def stream(
        self, prompt: str, images: Sequence[Picture] = (), videos: Sequence[Video] = (), sampling: Sampling = GREEDY
    ) -> Iterator[str]:
        """A question whose answer is not read to its end is forgotten."""
        with asking():
            *turns, stand_in = (*self.turns, *Question(prompt, images, videos).record().turns)
            whole = self.chat.prompt(Record("conversation", (*turns, stand_in)))
        known, cache = len(self._read), self._cache
        if not (0 < known < len(whole.ids) and np.array_equal(whole.ids[:known], self._read)):
            # A new picture may have made the earlier ones smaller.
            known, self._mark, self._read = 0, self._empty, self._read[:0]
        cache.mark = self._mark
        logits = cache.read([whole.split(known)[1]])
        self._mark, self._read = cache.mark, whole.ids

        ids: list[int] = []
        yield from pieces(self.chat, new_tokens(cache, logits, sampling, self.chat.tokenizer.stop_ids), ids)
        self.replies.append(self.chat.reply(ids))
        self.turns = (*turns, Turn(Role.assistant, (self.replies[-1].text,)))


def pieces(chat: Chat, tokens: Iterable[tuple[int, int]], ids: list[int]) -> Iterator[str]:
    """Text as soon as its characters are whole. The tokens gather in `ids`."""
    shown = 0
    for _, token in tokens:
        ids.append(token)
        if len(text := chat.tokenizer.decode(ids).rstrip("\ufffd")) > shown:
            yield text[shown:]
            shown = len(text)
    if rest := chat.tokenizer.decode(ids)[shown:]:
        yield rest


@contextmanager
def asking() -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise UserError(f"The question cannot be asked: {error}.") from None


def _batches(prompts: Iterable[tuple[T, Sample]], room: int) -> Iterator[list[tuple[T, Sample]]]:
    """A batch takes no more memory than one prompt of the training context."""
    batch: list[tuple[T, Sample]] = []
    for each in prompts:
        places = (len(batch) + 1) * (max(len(prompt.ids) for _, prompt in (*batch, each)) + room)
        if batch and (len(batch) == BATCH_ROWS or places > CONTEXT):
            yield batch
            batch = []
        batch.append(each)
    if batch:
        yield batch

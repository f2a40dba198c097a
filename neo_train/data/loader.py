"""The loader: builds the packs that the schedule planned, in worker processes, ahead of the model.

A sample that does not decode is dropped from its pack and named. Nothing else moves, so the schedule stays the
same. Each step carries its own cursor, so reading ahead cannot disturb a resume.
"""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Queue
from typing import NamedTuple

from torch import Tensor  # importing torch also makes tensors cross a pipe as shared memory, not as copies

from neo_train.batch import Batch
from neo_train.config import Data, Weighting
from neo_train.data import storage
from neo_train.data.collate import collate
from neo_train.data.index import Place
from neo_train.data.layout import Layout
from neo_train.data.record import Record
from neo_train.data.schedule import Pack, Step
from neo_train.data.serialize import Sample, serialize
from neo_train.data.shards import sample_in, to_record
from neo_train.data.tokenizer import Tokenizer
from neo_train.data.workers import Pool, guarded
from neo_train.errors import BadSample

REMOTE_READS = 16  # at once, in each worker


class Skip(NamedTuple):
    """A sample that was not trained on."""

    id: str
    shard: str
    cause: str
    is_drop: bool  # it failed to decode; otherwise its metadata ruled it out


class Loaded(NamedTuple):
    batch: Batch
    ids: list[str]  # of the batch's samples, or of its pairs of samples
    sources: list[int]
    tokens: int  # without padding
    shrunk: int  # samples that were shrunk to fit the context
    skips: list[Skip]
    keys: Sequence[str] = ()  # of its pairs


@dataclass(frozen=True)
class PackBuilder:
    tokenizer: Tokenizer
    data: Data
    weighting: Weighting
    prompts: Sequence[str]  # by source

    def __call__(self, pack: Pack, context: int) -> Loaded:
        samples, ids, sources, skips, keys, shrunk = [], [], [], [], [], 0
        for position, (item, content) in enumerate(zip(pack, _contents([item.place for item in pack]), strict=True)):
            name = f"the sample at byte {item.place.offset}"
            try:
                if isinstance(content, BadSample):
                    raise content
                record = to_record(sample_in(content)).asking(self.prompts[item.source])
                name = record.id
                if item.layout is None:
                    skips.append(Skip(name, item.place.url, item.cause or "", is_drop=False))
                    continue
                with guarded(position):
                    samples += self._samples(record, item.layout)
                keys += [item.key] * (record.rejected is not None)
                ids.append(name)
                sources.append(item.source)
                shrunk += item.layout.shrunk
            except BadSample as error:
                skips.append(Skip(name, item.place.url, str(error), is_drop=True))
        tokens = sum(len(sample.ids) for sample in samples)
        return Loaded(collate(samples, context, self.weighting), ids, sources, tokens, shrunk, skips, keys)

    def _samples(self, record: Record, layout: Layout) -> list[Sample]:
        options = self.tokenizer, self.data.end_of_text, self.data.video_decoder
        samples = [serialize(branch, layout, *options) for branch in record.branches]
        if (tokens := sum(len(sample.ids) for sample in samples)) > layout.tokens:
            raise BadSample(f"it has {tokens} tokens, more than the {layout.tokens} that its index gives")
        return samples


def _contents(places: list[Place]) -> Iterator[bytes | BadSample]:
    def read(place: Place) -> bytes | BadSample:
        try:
            return place.read()
        except BadSample as error:
            return error

    if not any(storage.is_remote(place.url) for place in places):
        yield from map(read, places)
        return
    with ThreadPoolExecutor(REMOTE_READS) as threads:
        yield from threads.map(read, places)


class Loader:
    def __init__(self, pool: Pool[Loaded], pin_memory: bool = False) -> None:
        self.pool, self.pin_memory = pool, pin_memory

    def stream(self, steps: Iterable[Step]) -> Generator[tuple[Step, Iterator[Loaded]], None, None]:
        """Each step with its batches, which must be used up before the next step is asked for."""
        ready: Queue[Step | Future | BaseException | None] = Queue(2 * self.pool.size + 2)
        is_closed = threading.Event()

        def feed() -> None:
            try:
                for step in steps:
                    ready.put(step)
                    for pack in step.packs:
                        if is_closed.is_set():
                            return
                        ready.put(self.pool.submit(pack, step.context, then=self._pinned))
                ready.put(None)
            except BaseException as error:
                ready.put(error)

        def take() -> Step | Loaded | None:
            entry = ready.get()
            if isinstance(entry, BaseException):
                raise entry
            return entry.result() if isinstance(entry, Future) else entry

        threading.Thread(target=feed, daemon=True).start()
        try:
            while isinstance(step := take(), Step):
                yield step, (loaded for _ in step.packs if isinstance(loaded := take(), Loaded))
        finally:
            is_closed.set()
            with suppress(Empty):
                while True:  # frees the feeder, which may be waiting for room
                    ready.get_nowait()

    def _pinned(self, loaded: Loaded) -> Loaded:
        return loaded._replace(batch=loaded.batch.map(Tensor.pin_memory)) if self.pin_memory else loaded

"""Generation: a batch of prompts is read at once, and then each gains a token a step until it stops."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neo_train.data.serialize import Sample
from neo_train.errors import UserError
from neo_train.infer.cache import Cache
from neo_train.infer.inputs import CONTEXT
from neo_train.model.neo import Neo


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless a temperature, `top_p` or `top_k` is given."""

    max_new_tokens: int = 256
    temperature: float | None = None  # 0 is greedy; by default 1 with `top_p` or `top_k`
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float = 1.0  # applies to the tokens of the answer so far
    seed: int | None = None  # a batch's prompt number i gets seed + i; by default it comes from torch's global one

    def __post_init__(self) -> None:
        for name, holds, wanted in (
            ("max_new_tokens", 1 <= self.max_new_tokens <= CONTEXT, f"from 1 to {CONTEXT}"),
            ("temperature", 0 <= (self.temperature or 0) < math.inf, "0 or more"),
            ("top_p", self.top_p is None or 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", self.top_k is None or self.top_k >= 1, "1 or more"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("seed", 0 <= (self.seed or 0) < 2**63, "from 0 to below 2**63"),
        ):
            if not holds:
                raise UserError(f"{name}={getattr(self, name)} must be {wanted}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.temperature is self.top_p is self.top_k is None

    def shaped(self, logits: Tensor, answer: list[int]) -> Tensor:
        """One row's logits after the penalty, temperature, top-k and top-p, in transformers' order."""
        logits = logits.float()
        if self.repetition_penalty != 1 and answer:
            said = torch.tensor(list(set(answer)), device=logits.device)
            factor = torch.where(logits[said] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
            logits = logits.index_put((said,), logits[said] * factor)
        if self.is_greedy:
            return logits
        logits = (logits - logits.max()) / max(self.temperature or 1, 1e-30)
        if self.top_k:
            logits = logits.masked_fill(logits < logits.topk(min(self.top_k, len(logits))).values[-1], -torch.inf)
        if self.top_p and self.top_p < 1:
            shares, order = logits.softmax(0).sort(descending=True)
            logits = logits.index_fill(0, order[F.pad(shares.cumsum(0), (1, -1)) >= self.top_p], -torch.inf)
        return logits


def generate(model: Neo, prompts: Sequence[Sample], sampling: Sampling, stop_ids: Collection[int]) -> list[list[int]]:
    """Each prompt's new ids, without the one that stopped it."""
    answers: list[list[int]] = [[] for _ in prompts]
    for number, token in new_tokens(*_read(model, prompts), sampling, stop_ids):
        answers[number].append(token)
    return answers


def _read(model: Neo, prompts: Sequence[Sample]) -> tuple[Cache, Tensor]:
    """Prompts that agree up to the end of their last picture, as questions about one image do, share that work."""
    heads, tails = zip(*(p.split(np.flatnonzero(p.visual).max(initial=0) + 1) for p in prompts), strict=True)
    contents = [(head.ids.tobytes(), *((p.shape, p.numpy().tobytes()) for p in head.pictures)) for head in heads]
    distinct = dict(zip(contents, heads, strict=True))
    if sum(len(head.pictures) for head in distinct.values()) == sum(len(head.pictures) for head in heads):
        cache = Cache(model, len(prompts))
        return cache, cache.read(prompts)
    cache, row_of = Cache(model, len(distinct)), {content: row for row, content in enumerate(distinct)}
    cache.read(list(distinct.values()))
    cache.keep([row_of[content] for content in contents])
    return cache, cache.read(tails)


def new_tokens(
    cache: Cache, logits: Tensor, sampling: Sampling, stop_ids: Collection[int]
) -> Iterator[tuple[int, int]]:
    """Each new id as it comes, with its row's number. `logits` are what the cache last gave."""
    mark = cache.mark
    numbers = list(range(len(logits)))  # the prompt in each row of the cache
    running: dict[int, list[int]] = {number: [] for number in numbers}
    generators = []
    if not sampling.is_greedy:
        seed = int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed
        generators = [torch.Generator(logits.device).manual_seed(seed + number) for number in numbers]

    def choose(number: int, row: Tensor) -> Tensor:
        row = sampling.shaped(row, running.get(number, []))
        return torch.multinomial(row.softmax(0), 1, generator=generators[number])[0] if generators else row.argmax()

    for left in reversed(range(sampling.max_new_tokens)):
        if not logits.sum(dtype=torch.float32).isfinite():
            raise UserError("The model's output is not finite. Its weights are damaged, or need bf16 or fp32.")
        is_plain = sampling.is_greedy and sampling.repetition_penalty == 1
        ids = logits.argmax(-1) if is_plain else torch.stack(list(map(choose, numbers, logits)))
        for number, token in zip(numbers, ids.tolist(), strict=True):
            if token in stop_ids:
                running.pop(number, None)
            elif number in running:
                running[number].append(token)
                yield number, token
        if cache.mark is not mark:
            raise UserError("A frame or a question came while this answer was being read. Ask again.")
        if not (running and left):
            return
        if len(running) <= 0.75 * len(numbers):  # dropping rows copies the cache, so it waits for a few
            rows = [row for row, number in enumerate(numbers) if number in running]
            cache.keep(rows)
            numbers, ids = list(running), ids[rows]
        logits, mark = cache.step(ids), cache.mark

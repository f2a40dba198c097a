"""Asking a task's questions: in batches, shared among the ranks, and going on where an earlier run stopped."""

import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from neo_train.data.record import Media, Record, Turn
from neo_train.data.serialize import Sample
from neo_train.errors import BadSample, UserError
from neo_train.evaluation.scores import Prediction, Scores, scores_of, table
from neo_train.evaluation.tasks import Problem, Task
from neo_train.files import append_lines, hold_folder, model_folder, read_json, read_lines, write_bytes, write_json
from neo_train.infer.chat import Chat
from neo_train.infer.checkpoint import load_model, open_checkpoint
from neo_train.infer.generate import Sampling
from neo_train.world import World

VERSION = 1
MOST_TOGETHER = 32  # questions about the same media that go to one rank
SHOWN_FAULTS = 3

Answer = dict[str, Any]  # a problem's `number`, with the `reply` or the `error` that kept it from being asked

log = logging.getLogger(__name__)


def run_eval(
    checkpoint: str, tasks: list[Task], out: Path | None, sampling: Sampling, system: str, blind: bool
) -> None:
    world, out = World.join(), out or _default_folder(checkpoint)
    folder = world.on_first(partial(model_folder, checkpoint))
    identity = world.on_first(partial(_identity, folder))
    chat = world.on_each(lambda: Chat(*load_model(str(folder), world.device), system))
    for task in tasks:
        job = {"version": VERSION, "checkpoint": identity, "task": task.digest, "system": system, **asdict(sampling)}
        own = out / (f"{task.name}-blind" if blind else task.name)
        with ExitStack() as stack:
            done = world.on_first(partial(_resume, own, job, stack))
            numbers = share(task.problems, (n for n in range(len(task.problems)) if n not in done), world)
            batches = answers(chat, task.problems, numbers, sampling, blind)
            done |= gathered(
                world, _recorded(batches, own / "replies" / f"rank-{world.rank}.jsonl", len(numbers), world)
            )
            world.on_first(partial(_conclude, own, task, done))
    world.leave_at_exit()


def _default_folder(checkpoint: str) -> Path:
    path = Path(checkpoint).expanduser()
    if path.name == "final" and path.with_name("metrics.jsonl").exists():
        return path.with_name("eval")
    return Path("eval", "-".join(re.findall(r"\w[\w.+-]*", checkpoint)[-3:]))


def share(problems: Sequence[Problem], numbers: Iterable[int], world: World) -> list[int]:
    """This rank's. Questions about the same media stay side by side, so that a batch reads those media once."""
    groups: dict[object, list[int]] = {}
    for number in numbers:
        files = tuple(file[:2] for media in problems[number].record.media for file in media.files)
        groups.setdefault(files or number, []).append(number)
    most = min(MOST_TOGETHER, max(1, sum(map(len, groups.values())) // world.size))
    runs = [group[i : i + most] for group in groups.values() for i in range(0, len(group), most)]
    return [number for run in runs[world.rank :: world.size] for number in run]


def answers(
    chat: Chat, problems: Sequence[Problem], numbers: Sequence[int], sampling: Sampling, blind: bool = False
) -> Iterator[list[Answer]]:
    """A batch at a time."""
    failed: list[Answer] = []
    records = (_without_media(problems[n].record) if blind else problems[n].record for n in numbers)

    def prompts() -> Iterator[tuple[int, Sample]]:
        for number, prompt in zip(numbers, chat.prompts(records), strict=True):
            try:
                yield number, prompt.result()
            except BadSample as error:
                failed.append({"number": number, "reply": "", "error": str(error)})

    for batch in chat.in_batches(prompts(), sampling):
        yield [{"number": number, "reply": reply.text.strip(), "error": None} for number, reply in batch]
    yield failed


def gathered(world: World, batches: Iterable[list[Answer]]) -> dict[int, Answer]:
    """All ranks' answers, by number."""
    shares = world.on_all(lambda: [answer for batch in batches for answer in batch])
    return {answer["number"]: answer for own in shares for answer in own}


def _recorded(batches: Iterable[list[Answer]], path: Path, count: int, world: World) -> Iterator[list[Answer]]:
    with tqdm(desc=path.parents[1].name, total=count, disable=None if world.is_first else True, leave=False) as bar:
        for batch in batches:
            append_lines(path, batch)
            bar.update(len(batch))
            yield batch


def judged(task: Task, done: dict[int, Answer]) -> tuple[list[Prediction], Scores]:
    predictions = []
    for number, problem in enumerate(task.problems):
        reply, error = done[number]["reply"], done[number]["error"]
        question = "".join(p if isinstance(p, str) else f"<{p.kind.name}>" for p in problem.record.turns[-2].parts)
        about = {"id": problem.id, "categories": problem.categories, "question": question, "truth": problem.key.truth}
        predictions.append({**about, "reply": reply, **problem.key.judge(reply)._asdict(), "error": error})
    return predictions, scores_of(task.problems, predictions)


def _without_media(record: Record) -> Record:
    def text_of(turn: Turn) -> Iterator[str]:
        for before, part in zip((None, *turn.parts), turn.parts, strict=False):
            if isinstance(part, str):
                yield part.removeprefix("\n") if isinstance(before, Media) else part

    return replace(record, turns=tuple(replace(turn, parts=tuple(text_of(turn))) for turn in record.turns))


def _identity(folder: Path) -> int:
    open_checkpoint(str(folder))
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))]
    return zlib.crc32(repr(files).encode() + (folder / "config.json").read_bytes())


def _resume(folder: Path, job: dict[str, Any], stack: ExitStack) -> dict[int, Answer]:
    """The replies so far. A question that could not be asked is tried again."""
    hold_folder(folder, stack)
    lines = (line for path in sorted(folder.glob("replies/*.jsonl")) for line in read_lines(path))
    if done := {line["number"]: line for line in lines if not line["error"]}:
        saved = read_json(folder / "job.json")
        if changed := [name for name in job if saved.get(name) != job[name]]:
            raise UserError(
                f"{folder} has replies for another {' and '.join(changed)}. Delete it, or use another --out."
            )
    write_json(folder / "job.json", job)
    return done


def _conclude(folder: Path, task: Task, done: dict[int, Answer]) -> None:
    predictions, scores = judged(task, done)
    write_bytes(folder / "predictions.jsonl", "".join(json.dumps(each) + "\n" for each in predictions).encode())
    write_json(folder / "scores.json", scores)
    print(f"{folder / 'predictions.jsonl'}\n{table(scores)}\n")
    failed = [f"{each['id']!r}: {each['error']}" for each in predictions if each["error"]]
    unparsed = [f"{p['id']!r}: {p['reply'][:100]!r}" for p in predictions if p["parsed"] is None and not p["error"]]
    if len(failed) == len(predictions):
        raise UserError(f"No question of {task.name} could be asked, such as {failed[0]}.")
    for what, faults in (("questions could not be asked", failed), ("replies could not be parsed", unparsed)):
        if faults:
            log.warning("\n  ".join([f"{len(faults):,} {what}, and count as wrong:", *faults[:SHOWN_FAULTS]]))

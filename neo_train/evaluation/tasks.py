"""Task files: VLMEvalKit's tables and others with their columns, POPE's lines, and any format that training reads.

A task is read whole before the model is. A malformed row is an error, since skipping it would change the score.
"""

import base64
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from neo_train.config import DEFAULT_PROMPT
from neo_train.data.columns import looks_like_media
from neo_train.data.local import local_media, natural_order
from neo_train.data.order import permutation
from neo_train.data.readers import Reader, find_inputs
from neo_train.data.record import File, Media, Record, Role, Turn
from neo_train.data.rows import parse_row
from neo_train.errors import BadSample, UserError
from neo_train.evaluation.answers import Choice, Exact, Key, Region, YesNo, first_box, normalized
from neo_train.evaluation.cells import as_list, index_of, key_of, options_of, question_cells, text_of

INSTRUCTIONS = {
    Choice: "\nAnswer with the option's letter from the given choices directly.",
    Exact: "\nAnswer the question using a single word or phrase.",
}
TEXT_COLUMNS = re.compile(r"question|answer|label|hint|[a-l]|(option|choice|candidate).*")  # never media
PASS_OFFSET = 10**6  # MMBench numbers a question's later passes index + n * this


class Problem(NamedTuple):
    id: str
    record: Record
    key: Key
    group: int  # the passes of one question share it
    categories: tuple[str, ...] = ()
    split: str = ""


@dataclass(frozen=True)
class Task:
    name: str
    problems: list[Problem]

    @property
    def digest(self) -> str:
        """Of what the model is asked."""
        digest = hashlib.sha256()
        for turn in (turn for problem in self.problems for turn in problem.record.turns[:-1]):
            parts = [part if isinstance(part, str) else [file[:2] for file in part.files] for part in turn.parts]
            digest.update(repr((turn.role, parts)).encode())
        return digest.hexdigest()[:16]

    def at_most(self, questions: int | None) -> "Task":
        """Drawn at random, but the same each time. Files are sorted by category, and POPE's alternate yes and no."""
        groups = list(dict.fromkeys(problem.group for problem in self.problems))
        kept = {groups[number] for number in permutation(len(groups), 0, "questions")[:questions]}
        return replace(self, problems=[problem for problem in self.problems if problem.group in kept])


def read_tasks(patterns: list[str], media_root: Path | None = None) -> list[Task]:
    names = [re.sub(r"[^\w.+-]+", "_", Path(pattern).stem).strip("._") or "task" for pattern in patterns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tasks have the name {twice[0]}. Rename one.")
    return [Task(name, _TaskReader(media_root).read(pattern)) for name, pattern in zip(names, patterns, strict=True)]


class _TaskReader:
    def __init__(self, media_root: Path | None) -> None:
        self.reader = Reader(media_root, {"question": "question"})
        self.spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lasts as long as the task's files do)
        self.images_of: dict[str, list[Any]] = {}  # by index, for the rows that refer to another's
        self.first_of: dict[tuple[str, str], int] = {}  # by a question's index and text
        self.passes: set[tuple[str, str]] = set()  # by their own

    def read(self, pattern: str) -> list[Problem]:
        found: list[tuple[str, Record | dict[str, Any], Path]] = []
        for place, entry, root in self._entries(pattern):
            with _at(place):
                if isinstance(entry, BadSample):
                    raise entry
                found.append((place, self._kept(entry) if isinstance(entry, Record) else self._row(entry), root))
        if not found:
            raise UserError(f"{pattern} has no questions.")

        problems = []
        for number, (place, entry, root) in enumerate(found):
            with _at(place):
                if isinstance(entry, Record):
                    problems.append(_of_record(entry, number))
                else:
                    problem = self._of_row(entry, root, number)
                    problems.append(problem._replace(group=self._first_pass(entry, problem)))
        if all(isinstance(p.key, Exact) and _yes_or_no(p.key) for p in problems):
            return [p._replace(key=YesNo(_yes_or_no(p.key))) for p in problems]
        return [
            p if isinstance(entry, Record) else _instructed(p) for p, (_, entry, _) in zip(problems, found, strict=True)
        ]

    def _entries(self, pattern: str) -> Iterator[tuple[str, Record | dict[str, Any] | BadSample, Path]]:
        for chunk in self.reader.chunks(find_inputs(pattern)):
            for part in [chunk] if isinstance(chunk, str) else ([row] for row in chunk):
                if not isinstance(part, str) and (cells := question_cells(part[0])):
                    yield f"{part[0].file}, row {part[0].number}", cells, part[0].media_root
                else:
                    yield from (
                        (f"{file}, row {row}", record, Path()) for file, row, record in self.reader.entries(part)
                    )

    def _spooled(self, content: bytes, name: str = "image") -> File:
        """Embedded media wait on the disk: a task may hold gigabytes of them."""
        offset, spool = self.spool.tell(), self.spool
        spool.write(content)
        size, checksum = len(content), hashlib.sha256(content).hexdigest()[:8]
        return File(f"{name} ({checksum})", size, lambda: os.pread(spool.fileno(), size, offset))

    def _kept(self, record: Record) -> Record:
        def kept(file: File) -> File:
            return file if os.path.isfile(file.name) else self._spooled(file.read(), file.name)  # noqa: PTH113

        def parts(turn: Turn) -> Iterator[str | Media]:
            return (p if isinstance(p, str) else Media(p.kind, tuple(map(kept, p.files))) for p in turn.parts)

        return replace(record, turns=tuple(replace(turn, parts=tuple(parts(turn))) for turn in record.turns))

    def _row(self, cells: dict[str, Any]) -> dict[str, Any]:
        """With its images as files, paths, or the index of another row."""
        numbered = [cells.pop(name) for name in sorted(cells, key=natural_order) if re.fullmatch(r"image_?\d+", name)]
        named = [cells.pop(name) for name in ("decoded_image", "image", "images") if name in cells]
        listed = next(filter(None, [*named, numbered, cells.get("image_path")]), [])
        images = []
        for entry in as_list(listed):
            entry = entry.get("bytes") or entry.get("path") if isinstance(entry, dict) else entry
            if isinstance(entry, str) and len(entry) > 64 and re.fullmatch(r"[\w+/=\s]+", entry):
                try:
                    entry = base64.b64decode(entry)
                except ValueError:
                    raise BadSample("its image is not whole base64; a spreadsheet may have cut the cell") from None
            images.append(self._spooled(entry) if isinstance(entry, bytes) else text_of(entry))
        index = index_of(cells.get("index", ""))
        self.images_of[index] = images = self._resolved(images, index)
        return cells | {"images": images}

    def _resolved(self, images: list[Any], own_index: str) -> list[Any]:
        """A row may name the index of another, before or after it. In joined tables, the latest counts."""
        is_reference = len(images) == 1 and isinstance(images[0], str) and index_of(images[0]) != own_index
        return self.images_of.get(index_of(images[0]), images) if is_reference else images

    def _first_pass(self, cells: dict[str, Any], problem: Problem) -> int:
        """The number of the first row that is this question, perhaps with its options rotated."""
        text, index = text_of(cells["question"]), index_of(cells.get("g_index", ""))
        if not index and re.fullmatch(r"[0-9]{1,18}", problem.id):
            # Tables that were joined repeat their indexes, and those rows are no passes.
            index = "" if (problem.id, text) in self.passes else str(int(problem.id) % PASS_OFFSET)
            self.passes.add((problem.id, text))
        if not (index and isinstance(problem.key, Choice)):
            return problem.group
        return self.first_of.setdefault((index, text), problem.group)

    def _of_row(self, cells: dict[str, Any], root: Path, number: int) -> Problem:
        images = self._resolved(cells["images"], "")
        options, answer = options_of(cells), cells.get("answer", cells.get("label"))
        lines = [*([text_of(cells["hint"])] if "hint" in cells else []), text_of(cells["question"])]
        text = "\n".join([*lines, *(f"{letter}. {option}" for letter, option in options.items())])
        if placed := [int(place) for place in re.findall(r"<image (\d)>", text)]:  # MMMU's
            if not all(0 < place <= len(images) for place in placed):
                raise BadSample(f"it names <image {max(placed)}> and has {len(images)} images")
            unplaced = [image for place, image in enumerate(images, 1) if place not in placed]
            images = [*unplaced, *(images[place - 1] for place in placed)]
            text = "<image>\n" * len(unplaced) + re.sub(r"<image \d>", "<image>", text)

        files = {f"embedded/{n}": image for n, image in enumerate(images) if isinstance(image, File)}
        if cells.keys() & {"start", "end"}:
            raise BadSample("it asks about a part of a video; cut the clip, and remove start and end")
        video = cells.get("video_path") or cells.get("video")
        row = {
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "?"}],
            "images": [f"embedded/{n}" if isinstance(image, File) else image for n, image in enumerate(images)],
            "video": str(Path(text_of(cells["prefix"]), video))
            if "prefix" in cells and isinstance(video, str)
            else video,
        }
        if not (images or video):  # a picture under another name is then used, or refused
            if cells.keys() & {"video_id", "videoid"}:
                raise BadSample("it names a video only by its id; add a column video with its path")
            del row["images"], row["video"]
            others = {name: cell for name, cell in cells.items() if not TEXT_COLUMNS.fullmatch(name)}
            row |= {name: cell for name, cell in others.items() if looks_like_media(name, cell)}
        name = index_of(next((cells[key] for key in ("index", "question_id", "id") if key in cells), number + 1))
        record = parse_row(row, lambda path: files.get(path) or local_media(root, path), name)
        category = text_of(cells.get("category", cells.get("task_type", "")))
        key = key_of(cells, options, answer)
        # POPE's table lists each of the three settings that a question belongs to.
        categories = re.split(r",(?=\S)", category) if isinstance(key, Exact) and _yes_or_no(key) else [category]
        return Problem(name, record, key, number, tuple(filter(None, categories)), text_of(cells.get("split", "")))


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise UserError(f"{place}: {error}.") from None


def _of_record(record: Record, number: int) -> Problem:
    """Its last answer is the truth, and the turns before are given."""
    record = record.asking(DEFAULT_PROMPT)
    if record.turns[-1].role != Role.assistant or not record.turns[-1].trained:
        raise BadSample("it needs a question and an answer, or a conversation that ends with an answer")
    answer = "".join(part for part in record.turns[-1].parts if isinstance(part, str))
    box = first_box(answer) if "<box>" in answer else None
    return Problem(record.id, record, Region(box) if box else Exact((answer,)), number)


def _instructed(problem: Problem) -> Problem:
    *earlier, question, answer = problem.record.turns
    question = replace(question, parts=(*question.parts, INSTRUCTIONS.get(type(problem.key), "")))
    return problem._replace(record=replace(problem.record, turns=(*earlier, question, answer)))


def _yes_or_no(key: Key) -> str:
    truths = {normalized(truth) for truth in key.truth} if isinstance(key, Exact) else set()
    return truths.pop() if truths in ({"yes"}, {"no"}) else ""

"""Whatever the user has, as `Record`s: finds the files and cuts them into chunks that workers read on their own."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from neo_train.data import storage, tables, video
from neo_train.data.columns import MEDIA_SUFFIXES, load_json, renamed
from neo_train.data.local import local_media
from neo_train.data.record import Record
from neo_train.data.rows import parse_row
from neo_train.data.shards import local_copy, open_shard, records_of
from neo_train.data.tables import Row
from neo_train.errors import BadSample, UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(dev)|(test))(?![a-z])")
# Ours, and those of Spark, img2dataset and Hugging Face.
NOTES = re.compile(r".*\.(idx|tok)|_SUCCESS|rejected(-by-index)?\.jsonl|(.*_stats|sizes|_info|dataset_infos?)\.json")
CHUNK_ROWS = 1000
CHUNK_BYTES = 2**26  # of rows that hold their media

Chunk = str | list[Row]  # a tar, or some rows


class Entry(NamedTuple):
    file: str
    row: int | str  # a line or row number, or a key
    record: Record | BadSample


@dataclass(frozen=True)
class Reader:
    media_root: Path | None = None
    fields: dict[str, str] = field(default_factory=dict)  # our field's name: the source's

    def chunks(self, inputs: Sequence[str]) -> Iterator[Chunk]:
        rows: list[Row] = []
        size = 0
        for url in inputs:
            if is_tar(url):
                if rows:
                    yield rows
                yield url
                rows, size = [], 0
                continue
            path = Path(url)
            for row in (
                _captioned_files(path) if path.is_dir() else tables.read_table(path, self.media_root, self.fields)
            ):
                rows.append(row)
                size += _size(row.value)
                if len(rows) == CHUNK_ROWS or size >= CHUNK_BYTES:
                    yield rows
                    rows, size = [], 0
        if rows:
            yield rows

    def entries(self, chunk: Chunk) -> Iterator[Entry]:
        """A record's media can be read only until the next chunk is begun."""
        if not isinstance(chunk, str):
            yield from (Entry(str(row.file), row.number, self._record(row)) for row in chunk)
            return
        with local_copy(chunk) as path, open_shard(path, chunk) as samples:
            for sample, record in zip(samples, records_of(samples, self.fields), strict=True):
                yield Entry(chunk, sample.key, record)

    def read(self, pattern: str) -> Iterator[Entry]:
        return (entry for chunk in self.chunks(find_inputs(pattern)) for entry in self.entries(chunk))

    def _record(self, row: Row) -> Record | BadSample:
        try:
            value = load_json(row.value) if isinstance(row.value, bytes) else row.value
            if isinstance(value, BadSample):
                return value
            if isinstance(value, dict) and self.fields:
                value = renamed(value, self.fields)
            return parse_row(value, lambda name: local_media(row.media_root, name), f"{row.file.name}:{row.number}")
        except BadSample as error:
            return error


def is_tar(url: str) -> bool:
    return url.lower().endswith(TAR_SUFFIXES)


def find_inputs(pattern: str, leave_out: Path | None = None) -> list[str]:
    """The data files that a file, folder, glob or brace pattern names. A folder of captioned files stays one."""
    inputs, matches = [], storage.expand(pattern)
    for url in matches:
        if storage.is_remote(url):
            inputs.append(url)
        elif Path(url).is_dir():
            inputs += _in_folder(Path(url), leave_out)
        elif not Path(url).is_file():
            raise UserError(f"{url} does not exist.")
        elif len(matches) == 1 or not NOTES.fullmatch(Path(url).name):  # `shards/*` also matches our own files
            inputs.append(url)
    for url in (url for url in inputs if not is_tar(url) and not Path(url).is_dir()):
        if storage.is_remote(url) or Path(url).suffix.lower() not in {*tables.SUFFIXES, ".txt"}:
            raise UserError(f"{url} is not a tar, or a local uncompressed JSON, JSONL, parquet, CSV, TSV or TXT.")
    if not inputs:
        raise UserError(f"{pattern} holds no data: no tars, tables, captioned files or text files.")
    listed = {annotation.resolve() for url in inputs for annotation in tables.annotations_of(url)}
    return [url for url in inputs if Path(url).resolve() not in listed] if listed else inputs


def files_behind(inputs: Sequence[str]) -> Iterator[str]:
    """Every file that gives these inputs' rows."""
    for url in inputs:
        if Path(url).is_dir():
            yield from (
                str(parent / name) for parent, names in _walk(Path(url)) for name in names if _is_captioned_kind(name)
            )
        else:
            yield from (url, *map(str, tables.annotations_of(url)))


def _is_captioned_kind(name: str) -> bool:
    return Path(name).suffix.lower() in MEDIA_SUFFIXES or name.lower().endswith(".txt")


def _walk(folder: Path, leave_out: Path | None = None) -> Iterator[tuple[Path, list[str]]]:
    seen = {leave_out.resolve()} - {folder.resolve()} if leave_out else set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if Path(parent).resolve() in seen:
            folders.clear()
            continue
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "_temporary")))
        yield Path(parent), sorted(name for name in names if not name.startswith("."))


def _in_folder(folder: Path, leave_out: Path | None) -> list[str]:
    """A folder holds one kind of data. The notes that tools leave beside it are passed over."""
    tars, table_files, texts, captioned, pictures = [], [], [], [], []
    for parent, names in _walk(folder, leave_out):
        if lost := {name[:-4] for name in names if name.endswith(".tar.idx")} - set(names):
            raise UserError(
                f"{parent / min(lost)} is missing, though its index is there. Restore it, or delete the index."
            )
        tars += [str(parent / name) for name in names if is_tar(name)]
        shard_stems = {name[:-4] for name in names if is_tar(name)}
        names = [name for name in names if not is_tar(name) and not NOTES.fullmatch(name)]
        captions = {name[:-4] for name in names if name.lower().endswith(".txt")}
        media = [Path(name) for name in names if Path(name).suffix.lower() in MEDIA_SUFFIXES]
        pictures += [str(parent / path) for path in media[:1]]
        captioned += [str(parent / path) for path in media if captions & {path.stem, path.name}][:1]
        described = {path.stem for path in media if path.stem in captions} | shard_stems
        table_files += [
            str(parent / name)
            for name in names
            if tables.SUFFIXES.intersection(Path(name.lower()).suffixes) and Path(name).stem not in described
        ]
        if not captioned:
            texts += [str(parent / name) for name in names if name.lower().endswith(".txt")]
    if len(kinds := [kind[0] for kind in (tars, table_files, captioned) if kind]) > 1:
        raise UserError(
            f"{folder} holds different kinds of data, such as {kinds[0]} and {kinds[1]}. "
            f"Name the files to read, for example '{folder}/**/*{Path(kinds[0]).suffix}'."
        )
    if texts and pictures and not kinds:
        raise UserError(
            f"{texts[0]} may be a caption, but no picture beside it has its name. Put each caption beside its "
            f"picture, such as {pictures[0]}, or give '{folder}/**/*.txt' to train on the texts alone."
        )
    _check_one_split(folder, tars or table_files or [str(Path(url).parent) for url in captioned])
    return [str(folder)] if captioned else tars or table_files or texts


def _check_one_split(folder: Path, urls: list[str]) -> None:
    """Training on the test split would go unnoticed, and make every later score wrong."""
    matches = ((url, SPLIT.search(url.removeprefix(str(folder)).lower())) for url in urls)
    if len(examples := list({match.lastindex: url for url, match in matches if match}.values())) > 1:
        raise UserError(
            f"{folder} holds several splits, such as {examples[0]} and {examples[1]}. "
            "Give the folder or pattern of the files that you mean."
        )


def _captioned_files(folder: Path) -> Iterator[Row]:
    """`cat.jpg` with its caption in `cat.txt` or `cat.jpg.txt`."""
    for parent, names in _walk(folder):
        captions = {name[:-4]: parent / name for name in names if name.lower().endswith(".txt")}
        unused = set(captions)
        for path in (parent / name for name in names if Path(name).suffix.lower() in MEDIA_SUFFIXES):
            stem = path.name if path.name in captions else path.stem
            unused.discard(stem)
            value: Any = BadSample(f"it has no caption in {path.stem}.txt")
            if stem in captions:
                kind = "video" if path.suffix.lower() in video.SUFFIXES else "image"
                caption = captions[stem].read_text("utf-8-sig", "surrogateescape")
                value = {"id": str(path.relative_to(folder)), kind: path.name, "caption": caption}
            yield Row(path, 1, value, parent)
        for stem in sorted(unused):
            yield Row(captions[stem], 1, BadSample("it has no image or video of the same name"), parent)


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return (
        sum(map(_size, value.values() if isinstance(value, dict) else value)) if isinstance(value, dict | list) else 0
    )

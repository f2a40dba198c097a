"""Files of rows: JSON, JSON Lines, InternVL meta files, parquet, CSV, TSV and plain text.

Each is read as a stream, so memory does not grow with the file. A bad row is handed on with its cause. Only damage
that hides where the next row starts is an error.
"""

import codecs
import csv
import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from neo_train.config import DIALOGUE_FIELDS, TEXT_FIELDS
from neo_train.data.columns import PICTURE_FIELDS, plain_name
from neo_train.data.record import MAX_RECORD_BYTES
from neo_train.errors import BadSample, UserError
from neo_train.files import check_downloaded

SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv"}
DOCUMENT_CHARACTERS = 2**18  # a text file is cut into documents of about this size, at line ends

COLUMNS = {
    "image": ("image", "images", *PICTURE_FIELDS),
    "video": ("video", "video_path"),
    "caption": ("caption", "text", "title", "description"),
    "conversations": DIALOGUE_FIELDS,
    "id": ("id",),
}


class Row(NamedTuple):
    file: Path
    number: int  # its line, or its place among the file's rows; from 1
    value: Any  # parsed, or a line of JSON as bytes, or a BadSample
    media_root: Path


def read_table(path: Path, media_root: Path | None, fields: dict[str, str]) -> Iterator[Row]:
    """Media paths start at `media_root`, or at the file's own folder."""
    root, suffix = media_root or path.parent, path.suffix.lower()
    check_downloaded(path)
    try:
        if suffix == ".parquet":
            values = _parquet(path)
        elif suffix in (".csv", ".tsv"):
            values = _delimited(path, fields)
        elif suffix == ".txt":
            values = _documents(path)
        else:
            values = _json(path)
        for number, value in values:
            if _is_internvl_meta(value):
                yield from _internvl(path, value, media_root)
            else:
                yield Row(path, number, value, root)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _json(path: Path) -> Iterator[tuple[int, Any]]:
    import ijson

    with path.open("rb") as file:
        head = file.read(4096)
        if b"\0" in head:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        file.seek(start)
        first_line = head[start:].lstrip().partition(b"\n")[0].strip()
        is_array = first_line.startswith(b"[")
        # Either format is saved under either name. Only a pretty-printed object has no row on its first line.
        if not is_array and first_line != b"{" and (path.suffix.lower() != ".json" or b'"annotation"' not in head):
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES), b""), 1):
                if line.strip():
                    yield number, line.removeprefix(codecs.BOM_UTF8)
            return
        number = 0
        try:
            for number, value in enumerate(ijson.items(file, "item" if is_array else "", multiple_values=True), 1):
                yield number, value
        except ijson.JSONError as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            hint = " JSON has no NaN; write null, or save it as JSON Lines." * ("NaN" in cause)
            raise UserError(f"{path} is not valid JSON after row {number}: {cause.splitlines()[0]}{hint}") from None


def annotations_of(url: str) -> list[Path]:
    """The files that an InternVL meta file lists. For any other file, none."""
    meta = next(_json(Path(url)), (0, None))[1] if url.lower().endswith(".json") else None
    return (
        [_base_of(Path(url), entry) / entry["annotation"] for entry in meta.values()] if _is_internvl_meta(meta) else []
    )


def _base_of(meta_path: Path, entry: dict[str, Any]) -> Path:
    for base in (meta_path.parent, Path.cwd()):
        if (base / str(entry["annotation"])).is_file():
            return base
    raise UserError(f"{meta_path}: its annotation {entry['annotation']} does not exist.")


def _is_internvl_meta(value: Any) -> TypeGuard[dict[str, dict[str, Any]]]:
    return (
        bool(value)
        and isinstance(value, dict)
        and all(isinstance(v, dict) and "annotation" in v for v in value.values())
    )


def _internvl(path: Path, meta: dict[str, dict[str, Any]], media_root: Path | None) -> Iterator[Row]:
    """Each listed data set, `repeat_time` times over. A fraction takes that share of its first rows."""
    for name, entry in meta.items():
        base, repeats = _base_of(path, entry), entry.get("repeat_time", 1)
        if not isinstance(repeats, int | Decimal) or not 0 <= repeats <= 1000:
            raise UserError(f"{path}: the repeat_time of {name} is {repeats!r}; it must be from 0 to 1000.")
        annotation, root = base / entry["annotation"], (media_root or base) / (entry.get("root") or "")
        for done in range(math.ceil(repeats)):
            limit = None if repeats - done >= 1 else int(sum(1 for _ in _json(annotation)) * (repeats - done))
            yield from (Row(annotation, number, value, root) for number, value in islice(_json(annotation), limit))


def _parquet(path: Path) -> Iterator[tuple[int, Any]]:
    from neo_train.data.parquet import rows_of

    return enumerate(rows_of(path), 1)


def _delimited(path: Path, fields: dict[str, str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header_line, delimiter, names = _header(path, list(islice(file, 20)), fields)

        def reader(quoting: Any) -> Any:
            file.seek(0)
            lines = islice(file, header_line, None)
            return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)

        rows = reader(csv.QUOTE_MINIMAL)
        try:
            for cells in rows:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error  # a stray quote has swallowed whole rows
            rows = reader(csv.QUOTE_MINIMAL)
        except csv.Error as error:
            if delimiter != "\t":
                raise UserError(
                    f"{path}, line {header_line + rows.line_num}: {error}. Double each quote within a quoted cell."
                ) from None
            rows = reader(csv.QUOTE_NONE)  # many TSV files have no quoting, so their quotes are text
        columns = _columns(path, names, fields)
        for cells in rows:
            if not any(cell.strip() for cell in cells) or list(map(plain_name, cells)) == names:
                continue  # an empty row, or the header again where files were joined
            value: Any = {ours: cells[place].strip() if place < len(cells) else "" for ours, place in columns.items()}
            if any(cell.strip() for cell in cells[len(names) :]):
                value = BadSample(
                    f"it has {len(cells)} cells under {len(names)} columns; quote cells that hold {delimiter!r}"
                )
            yield header_line + rows.line_num, value


def _header(path: Path, lines: list[str], fields: dict[str, str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. A title may stand above it."""
    text_columns = {*COLUMNS["caption"], *TEXT_FIELDS, "chosen", *map(plain_name, fields.values())}
    for number, line in enumerate(lines, 1):
        delimiter = max("\t,;|", key=line.count)
        names = list(map(plain_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
        if text_columns.intersection(names):
            return number, delimiter, names
    wanted = next(iter(fields.values()), "caption")
    raise UserError(f"{path} has no header that names a {wanted} column. Add one, such as: image,{wanted}")


def _columns(path: Path, names: list[str], fields: dict[str, str]) -> dict[str, int]:
    """The place of each column, by our name for it, or else its own. A recipe's names are mapped later."""
    columns = {}
    for ours, aliases in (COLUMNS | {ours: (plain_name(theirs),) for ours, theirs in fields.items()}).items():
        if name := next((alias for alias in aliases if alias in names), None):
            if names.count(name) > 1:
                raise UserError(f"{path} has two columns named {name}.")
            columns[ours] = names.index(name)
    if "caption" in columns and not columns.keys() & {"image", "video", "conversations"}:
        if set(names) - {"text", "id", ""}:
            raise UserError(f"{path} has no column of local files among: {', '.join(names)}. Name it `image`.")
        columns["text"] = columns.pop("caption")
    others = {name: place for place, name in enumerate(names) if place not in columns.values()}
    return others | {fields.get(ours, ours): place for ours, place in columns.items()}


def _documents(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        number = 1
        while text := file.read(DOCUMENT_CHARACTERS) + file.readline(DOCUMENT_CHARACTERS):
            yield number, {"text": text}
            number += text.count("\n")

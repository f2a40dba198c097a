"""A row's fields in every format: our names for them, other people's and a recipe's, and what counts as empty."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from neo_train.config import DIALOGUE_FIELDS, MEDIA_FIELDS, TEXT_FIELDS
from neo_train.data import images, video
from neo_train.errors import BadSample

MEDIA_SUFFIXES = images.SUFFIXES | video.SUFFIXES
# Hugging Face's metadata.jsonl has file_name, open_clip's tables filepath, and img2dataset's parquet jpg.
PICTURE_FIELDS = ("jpg", "file_name", "image_path", "filepath", "file_path", "filename", "file", "path", "img")


def plain_name(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def is_null(value: Any) -> bool:
    """pandas writes NaN for null, and polars a struct of nulls."""
    if isinstance(value, dict):
        return bool(value) and all(part is None for part in value.values())
    return value is None or (isinstance(value, float) and math.isnan(value))


def renamed(row: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    """`fields` gives the source's name for each of ours. No other text stands in for one that the row lacks."""
    row, theirs = {plain_name(name): value for name, value in row.items()}, set(map(plain_name, fields.values()))
    replaced = {*theirs, *(TEXT_FIELDS if fields.keys() & set(TEXT_FIELDS) else ())}
    mapped = {ours: row[plain_name(name)] for ours, name in fields.items() if plain_name(name) in row}
    return {name: value for name, value in row.items() if name not in replaced} | mapped


def with_medium_named(row: dict[str, Any]) -> dict[str, Any]:
    """With a medium that stands under another common name as `image` or `video`."""
    if not row.keys() & set(MEDIA_FIELDS):
        for name in (*PICTURE_FIELDS, "video_path"):
            if _is_medium(value := row.get(name)):
                return row | {"image" if isinstance(value, bytes | dict) or is_picture(value) else "video": value}
    return row


def has_text(row: Mapping[str, Any]) -> bool:
    """Whether a row holds a conversation or document, as opposed to notes on a caption."""
    return any(row.get(name) for name in (*DIALOGUE_FIELDS, "texts", "chosen", "completion"))


def is_picture(entry: Any) -> bool:
    name = entry.get("path") if isinstance(entry, dict) else entry
    return isinstance(name, str) and (
        name.startswith("data:image") or PurePath(name).suffix.lower() in images.SUFFIXES - {".gif"}
    )


def looks_like_media(field: str, value: Any, by_name: bool = True) -> bool:
    """Ignoring such a field would train on answers about a picture that the model never saw."""
    value = value[0] if isinstance(value, list) and value else value
    if by_name and re.fullmatch(r"(image|img|photo|picture)_?(id|name|file|url|path|base64|b64|\d+)", field):
        return value not in (None, "", [])
    return field not in ("id", "system", "title", "prompt", "completion", *TEXT_FIELDS) and _is_medium(value)


def _is_medium(value: Any) -> bool:
    if isinstance(value, bytes) or (isinstance(value, dict) and value.keys() >= {"bytes", "path"}):
        return not is_null(value)
    is_name = isinstance(value, str) and len(value) < 1000
    return is_name and PurePath(value.partition("?")[0]).suffix.lower() in MEDIA_SUFFIXES - {".ts"}


def load_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"it is not valid JSON in UTF-8: {error}") from None

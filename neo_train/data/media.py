"""The images and videos that a row names or holds: paths, data URLs, bytes, and lists or folders of frames."""

import base64
import re
from collections.abc import Callable
from typing import Any

from neo_train.data.columns import is_null, is_picture, load_json
from neo_train.data.record import File, Kind, Media
from neo_train.errors import BadSample

Fetch = Callable[[str], File | list[File]]  # a medium by name; a folder of frames gives a list


def listed_media(row: dict[str, Any], fetch: Fetch) -> list[Media]:
    if row.get("image") and row.get("images") and row["images"] not in (row["image"], [row["image"]]):
        raise BadSample("it has both image and images, and they differ")
    images, videos = (
        load_json(cell) if isinstance(cell, str) and cell.startswith('["') else cell
        for cell in (row.get("images") or row.get("image"), row.get("videos") or row.get("video"))
    )
    # `video: [a, b]` lists frames when its entries are pictures, and otherwise whole videos.
    if isinstance(videos, list) and videos and all(is_picture(entry) for entry in videos):
        videos = [videos]
    return [
        medium(kind, entry, fetch)
        for kind, entries in ((Kind.image, images), (Kind.video, videos))
        for entry in (entries if isinstance(entries, list) else [entries])
        if entry and not is_null(entry)
    ]


def medium(kind: Kind, entry: Any, fetch: Fetch) -> Media:
    found = [_file(frame, fetch) for frame in entry] if isinstance(entry, list) else _file(entry, fetch)
    if isinstance(found, File):
        return Media(kind, (found,))
    frames = tuple(frame for frame in found if isinstance(frame, File))
    if kind == Kind.image or not frames or len(frames) < len(found):
        raise BadSample(f"{str(entry)[:200]} is not {'an image' if kind == Kind.image else 'a video or its frames'}")
    return Media(Kind.frames, frames)


def _file(entry: Any, fetch: Fetch) -> File | list[File]:
    name = "embedded"
    if isinstance(entry, dict):  # Hugging Face's {bytes, path}, or OpenAI's {url}
        name = str(entry.get("path") or name)
        entry = entry.get("bytes") or entry.get("url") or entry.get("path")
    if isinstance(entry, bytes):
        return File.of(name, entry)
    if not isinstance(entry, str):
        raise BadSample(f"a medium must be a path, a data URL or bytes, not {type(entry).__name__}")
    if data_url := re.match(r"data:[\w-]*/?([\w.+-]*)[^,]*;base64,", entry):
        try:
            return File.of(f"{name}.{data_url[1]}", base64.b64decode(entry[data_url.end() :]))
        except ValueError:
            raise BadSample("a data URL is not valid base64") from None
    if re.match(r"(https?|s3|gs)://", entry):
        raise BadSample(f"{entry[:200]} is not a local file; download it first, for example with img2dataset")
    return fetch(entry.removeprefix("file://"))

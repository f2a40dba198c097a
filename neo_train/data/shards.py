"""WebDataset tars: their members grouped into samples, and each sample as a `Record`.

The stock library ends a key at its first dot, which merges `a.v1.jpg` and `a.v2.jpg`. Here a key is the name of a
sample's .json or .txt member, less that extension.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

from neo_train.config import TEXT_FIELDS
from neo_train.data import storage, video
from neo_train.data.columns import MEDIA_SUFFIXES, has_text, load_json, renamed
from neo_train.data.local import natural_order
from neo_train.data.record import MAX_RECORD_BYTES, File, Kind, Media, Record
from neo_train.data.rows import parse_row, to_row
from neo_train.errors import BadSample, UserError
from neo_train.files import check_downloaded

MAX_MEMBERS = 2_000_000
TEXT_SUFFIXES = (".json", ".txt")
COMPRESSED: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class TarSample(NamedTuple):
    key: str
    members: dict[str, File]  # by what follows the key and its dot, in lower case
    offset: int  # of its first header
    size: int  # up to the end of its last member


@contextmanager
def open_shard(path: Path, name: str) -> Iterator[list[TarSample]]:
    """The samples of a whole uncompressed tar. Their members can be read while it is open."""
    check_downloaded(path)
    with path.open("rb") as file:
        try:
            samples, end = _samples(file, name)
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"{name} is cut short, or is compressed and not named so (.tar.gz): {error}.") from None
        file.seek(end)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # `tarfile` takes a cut for the end
            raise UserError(f"{name} is cut short or damaged at byte {end:,}. Copy or download it again.")
        while block := file.read(2**20):
            if block.strip(b"\0"):
                raise UserError(f"{name} has more data after its end. If tars were joined, keep them apart.")
        yield samples


@contextmanager
def local_copy(url: str) -> Iterator[Path]:
    """A tar that can be read at any offset. A remote or compressed one is unpacked into a temporary file."""
    with ExitStack() as stack:
        path = Path(url)
        if storage.is_remote(url):
            path = Path(stack.enter_context(NamedTemporaryFile()).name)
            storage.download(url, path)
        if unpack := COMPRESSED.get(_suffix(url)):
            try:
                with unpack(path) as source:
                    path = Path(stack.enter_context(NamedTemporaryFile()).name)
                    with path.open("wb") as target:
                        shutil.copyfileobj(source, target)
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise UserError(f"{url} cannot be unpacked: {error}.") from None
        yield path


def records_of(samples: list[TarSample], fields: Mapping[str, str] | None = None) -> Iterator[Record | BadSample]:
    """A whole shard's records. Among pictures, a text with no picture has lost it and is not a document."""
    has_media = any(map(_media_members, samples))
    for sample in samples:
        try:
            if has_media and "txt" in sample.members and not _media_members(sample):
                raise BadSample("its caption has no image or video of the same name")
            yield to_record(sample, fields)
        except BadSample as error:
            yield error


def sample_in(content: bytes) -> TarSample:
    """The one sample in a byte range that the index gives."""
    ending = bytes(-len(content) % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE)
    (sample,), _ = _samples(io.BytesIO(content + ending), "a sample")
    return sample


def to_record(sample: TarSample, fields: Mapping[str, str] | None = None) -> Record:
    """Our own rows, LLaVA-style rows, and captions as img2dataset writes them."""
    members = sample.members
    if (size := sum(file.size for file in members.values())) > MAX_RECORD_BYTES:
        raise BadSample(f"it takes {size:,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    row = load_json(members["json"].read()) if "json" in members else {}
    if isinstance(row, list) and row and isinstance(row[0], dict) and has_text(row[0]):
        raise BadSample("its JSON lists a whole data set; unpack the tar and prepare that file")
    if not isinstance(row, dict):
        row = {"conversations": row}
    row = renamed(row, fields or {})
    media = _media_members(sample)

    if not has_text(row):
        text = row.get("caption", row.get("text"))
        if "txt" in members and not set(fields or {}) & set(TEXT_FIELDS):
            text = members["txt"].read().decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
        if text is None:
            found = [*members, *(f"json's {name}" for name in row)]
            raise BadSample(f"it has no txt, and no conversation or caption in a json, only: {', '.join(found)}")
        row = {"caption": text} if media else row | {"caption" if "caption" in row else "text": text}

    def fetch(name: str) -> File:
        for within in (name.lower(), name.lower().removeprefix(PurePosixPath(sample.key).name.lower() + ".")):
            if within in members:
                return members[within]
        if len(media) == 1 and (row.get("image") or row.get("images") or row.get("video")) in (name, [name]):
            return members[media[0]]  # the row still has the path from before it was packed
        raise BadSample(f"the tar has no member {sample.key}.{name}")

    kinds = [Kind.video if _suffix("." + name) in video.SUFFIXES else Kind.image for name in media]
    attached = [Media(kind, (members[name],)) for kind, name in zip(kinds, media, strict=True)]
    record = parse_row(row, fetch, sample.key, attached)
    if not record.media and (unread := [name for name in members if _suffix("." + name) not in TEXT_SUFFIXES]):
        raise BadSample(f"its member {sample.key}.{unread[0]} is not an image or video by its name")
    return record


def write_shard(path: Path, samples: Iterable[tuple[str, Record]]) -> None:
    """Keys must hold no dot. Media bytes stay as they are, and equal input gives an equal file."""
    from webdataset import TarWriter

    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for key, record in samples:
            row, files = to_row(record)
            members = {name: file.read() for name, file in files.items()}
            writer.write({"__key__": key, "json": json.dumps(row, ensure_ascii=False).encode(), **members})


def _media_members(sample: TarSample) -> list[str]:
    return sorted((name for name in sample.members if _suffix("." + name) in MEDIA_SUFFIXES), key=natural_order)


def _samples(file: IO[bytes], name: str) -> tuple[list[TarSample], int]:
    tar = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115 (the caller closes the file)
    if len(members := list(islice(tar, MAX_MEMBERS + 1))) > MAX_MEMBERS:
        raise UserError(f"{name} has more than {MAX_MEMBERS:,} members. Unpack it and prepare the folder.")
    members = [member for member in members if not member.isdir() and not _is_hidden(member.name)]
    media_stems = {_stem(member.name) for member in members if _suffix(member.name) in MEDIA_SUFFIXES}
    text_stems = {_stem(member.name) for member in members if _suffix(member.name) in TEXT_SUFFIXES}
    # `a.ocr.txt` beside `a.json` belongs to `a`, unless it has a picture of its own.
    keys = {stem for stem in text_stems if stem in media_stems or not text_stems.intersection(_prefixes(stem))}

    groups: dict[str, list[tarfile.TarInfo]] = {}
    for member in members:
        key = next((prefix for prefix in _prefixes(member.name) if prefix in keys), _stem(member.name))
        groups.setdefault(key, []).append(member)

    def as_file(member: tarfile.TarInfo) -> File:
        def read() -> bytes:
            if not member.isfile():
                raise BadSample(f"{member.name} is a link; make the tar with --dereference --hard-dereference")
            file.seek(member.offset_data)
            return file.read(member.size)

        return File(member.name, member.size, read)

    samples = []
    for key, group in groups.items():
        files = {member.name[len(key) + 1 :].lower(): as_file(member) for member in group}
        if len(files) < len(group):
            raise UserError(f"{name} has a member of {key} twice. If it was updated with `tar r`, make it anew.")
        first, last = group[0], group[-1]
        samples.append(TarSample(key, files, first.offset, last.offset_data + last.size - first.offset))
    return samples, tar.offset


def _is_hidden(name: str) -> bool:
    """macOS's `._x.jpg`, WebDataset's `__metadata__`, and the folders that tools leave behind."""
    return bool(re.search(r"^__[^/]*__($|/)|(^|/)(\.[^/]*$|(__MACOSX|\.git|\.ipynb_checkpoints)/)", name))


def _prefixes(name: str) -> Iterator[str]:
    """`d/a.b.c` gives `d/a.b`, then `d/a`."""
    while (stem := _stem(name)) != name:
        yield (name := stem)


def _stem(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if dot and "/" not in extension else name


def _suffix(name: str) -> str:
    return name[len(_stem(name)) :].lower()

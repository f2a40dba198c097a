"""Files that are whole or absent, whenever the process dies, and model folders named by path or hub id."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from neo_train.errors import Outage, UserError


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, which replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, json.dumps(value, indent=indent).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def check_downloaded(path: Path) -> None:
    """A clone made without Git LFS holds a short note in place of each large file."""
    if path.stat().st_size < 200 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a Git LFS pointer. Fetch its contents with: git lfs pull")


def append_lines(path: Path, rows: Iterable[Any]) -> None:
    """JSON Lines. They start on a new line, in case a kill left the last one unfinished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("\n" + "".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path: Path) -> Iterator[Any]:
    """The whole lines of a JSON Lines file that we wrote, and that may be missing or still growing."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)


def hold_folder(folder: Path, stack: ExitStack) -> None:
    """Lock it until the stack closes. The system also unlocks it when the process ends, however that happens."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=3)
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Wait for it, or use another folder.") from None
    stack.callback(lock.release)


def draft_of(folder: Path) -> Path:
    """Where a folder's files are written before `publish` gives it its name."""
    return folder.with_name(f".{folder.name}.partial")


def publish(folder: Path) -> None:
    """Rename the folder's finished draft into place."""
    sync(draft_of(folder))
    draft_of(folder).rename(folder)
    sync(folder.parent)


def discard(folder: Path) -> None:
    """Delete a folder and any draft of it. It loses its name first, so it is never seen half deleted."""
    shutil.rmtree(draft_of(folder), ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(draft_of(folder)))


def once(folder: Path, make: Callable[[Path], None]) -> None:
    """Make a folder whole, unless it exists."""
    if not folder.exists():
        discard(folder)
        make(draft_of(folder))
        publish(folder)


def model_folder(name: str, weights: bool = True, revision: str | None = None) -> Path:
    """The local folder of a model given by path or hub id. Code and pickles are never downloaded."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().absolute()
    from huggingface_hub import snapshot_download

    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name.partition("/")[0]).exists()
    if not is_hub_id:
        raise UserError(f"{name} is not a folder. Give a folder that holds config.json, or a hub id.")
    try:
        patterns = ["*.json", "*.txt", "*.model", *["*.safetensors"] * weights]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise Outage(f"{name} is not a folder, and the hub did not serve it: {cause}") from None


def shipped(name: str) -> Path:
    """`conf` or `data_recipes`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name

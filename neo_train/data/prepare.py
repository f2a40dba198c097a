"""`prepare`: any supported input into indexed shards, or indexes for shards that exist.

Each chunk of input becomes its own shards and leaves a receipt once they are whole, so an interrupted run goes on
where it stopped. Every row ends up in a shard or in the list of rejected rows.
"""

import glob
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from neo_train.data import index, storage
from neo_train.data.layout import probe
from neo_train.data.local import MISSING
from neo_train.data.readers import Chunk, Entry, Reader, files_behind, find_inputs
from neo_train.data.record import Record
from neo_train.data.shards import write_shard
from neo_train.data.tokenizer import Tokenizer
from neo_train.data.workers import Pool, available_cores, guarded
from neo_train.errors import BadSample, UserError
from neo_train.files import atomic_file, hold_folder, read_json, write_bytes, write_json
from neo_train.recipes import PROMPT_FILE, Recipe, load_recipe

VERSION = 1
SHARD_BYTES = 2**30
PROBE_TIMEOUT_S = 300
STATE = ".prepare"  # in the output folder: the job and the receipts


class Rejected(NamedTuple):
    file: str
    row: int | str
    cause: str


class Receipt(NamedTuple):
    shards: int
    samples: int
    rejected: list[Rejected]


@dataclass
class Summary:
    rejected_path: Path
    shards: int = 0
    samples: int = 0
    rejected: int = 0
    examples: list[Rejected] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.samples:,} samples in {self.shards:,} shards; {self.rejected:,} rejected"]
        if self.rejected:
            lines[0] += f", listed in {self.rejected_path}"
            lines += [f"  {Path(file).name}, row {row}: {cause}" for file, row, cause in self.examples]
        return "\n".join(lines)


def run_prepare(
    source: str,
    out: Path | None,
    tokenizer_name: str | None,
    recipe_name: str | None,
    media_root: Path | None,
    workers: int | None,
) -> Summary:
    recipe = load_recipe(recipe_name) if recipe_name else Recipe()
    is_download = Path(source).is_dir()  # a recipe's paths lie within the downloaded folder
    patterns = (
        [f"{glob.escape(source)}/{files}" if files else source for files in recipe.files] if is_download else [source]
    )
    inputs = list(dict.fromkeys(url for pattern in patterns for url in find_inputs(pattern, leave_out=out)))
    if media_root is None and recipe.media_root is not None:
        media_root = (Path(source) if is_download else Path(inputs[0]).parent) / Path(recipe.media_root).expanduser()
    if media_root and not media_root.is_dir():
        raise UserError(f"The media root {media_root} is not a folder.")
    tokenizer = Tokenizer.named(tokenizer_name) if tokenizer_name else None
    workers = available_cores() if workers is None else workers

    are_shards = all(url.endswith(".tar") for url in inputs) and not recipe.fields
    if are_shards and (out is None or all(out.resolve() == Path(url).parent.resolve() for url in inputs)):
        return index_in_place(inputs, tokenizer, workers, _rejected_list_for(inputs))
    if out is None:
        raise UserError(f"{source} must be converted, so it needs --out DIR.")
    summary = convert(
        inputs, Reader(media_root and media_root.absolute(), recipe.fields), out.absolute(), tokenizer, workers
    )
    if recipe.prompt is not None:
        write_bytes(out / PROMPT_FILE, recipe.prompt.encode())
    return summary


def fingerprint(inputs: Sequence[str], reader: Reader) -> tuple[str, int]:
    """A digest that changes when any file that gives rows does, and those files' total size."""
    digest, size = hashlib.sha256(repr((VERSION, reader)).encode()), 0
    for stat in map(storage.stat, files_behind(inputs)):
        digest.update(repr(stat).encode())
        size += stat.size
    return digest.hexdigest()[:16], size


def convert(inputs: Sequence[str], reader: Reader, out: Path, tokenizer: Tokenizer | None, workers: int) -> Summary:
    job_path, job = out / STATE / "job.json", fingerprint(inputs, reader)[0]
    if job_path.exists() and any(out.glob("*.tar")) and read_json(job_path)["input"] != job:
        raise UserError(f"{out} was prepared from other or older input. Use a new folder, or delete that one.")
    if not job_path.exists() and any(out.glob("*.tar")):
        raise UserError(f"{out} already holds shards from elsewhere. Use a new folder.")
    with ExitStack() as stack:
        hold_folder(out / STATE, stack)
        pool = stack.enter_context(Pool(partial(_convert_chunk, reader, out, job, tokenizer), workers, PROBE_TIMEOUT_S))
        write_json(job_path, {"version": VERSION, "input": job, "shards": None})
        for draft in out.glob(".*.partial"):
            draft.unlink()
        summary = summarize(pool.map(enumerate(reader.chunks(inputs))), out / "rejected.jsonl")
        write_json(job_path, {"version": VERSION, "input": job, "shards": summary.shards})
    return summary


def check_finished(folder: Path) -> None:
    """Training on part of a data set would go unnoticed."""
    if (job := folder / STATE / "job.json").exists():
        if (written := read_json(job)["shards"]) is None:
            raise UserError(f"`prepare` has not finished {folder}. Run the same `prepare` command again.")
        if (found := len(list(folder.glob("*.tar")))) < written:
            raise UserError(
                f"{folder} has {found} of the {written} shards that `prepare` wrote. Run it again, or delete "
                f"{job.parent} if the others were removed on purpose."
            )


def index_in_place(urls: Sequence[str], tokenizer: Tokenizer | None, workers: int, rejected_path: Path) -> Summary:
    """Index what is new or has changed."""
    with Pool(partial(_index_shard, tokenizer), workers, PROBE_TIMEOUT_S) as pool:
        return summarize(pool.map((url,) for url in urls), rejected_path, len(urls))


def _rejected_list_for(urls: Sequence[str]) -> Path:
    """Beside the first shard if that is possible, and apart from the list that converting wrote."""
    folder = Path(urls[0]).parent
    return (folder if index.is_writable(folder) else index.cache_folder()) / "rejected-by-index.jsonl"


def summarize(receipts: Iterable[Receipt], rejected_path: Path, chunks: int | None = None) -> Summary:
    summary = Summary(rejected_path)
    with (
        atomic_file(rejected_path) as draft,
        draft.open("w") as file,
        tqdm(total=chunks, unit=" chunks", disable=None, leave=False) as bar,
    ):
        for receipt in receipts:
            summary.shards += receipt.shards
            summary.samples += receipt.samples
            summary.rejected += len(receipt.rejected)
            summary.examples += receipt.rejected[: 5 - len(summary.examples)]
            file.writelines(json.dumps(row._asdict()) + "\n" for row in receipt.rejected)
            bar.set_postfix(samples=summary.samples, rejected=summary.rejected, refresh=False)
            bar.update()
    return summary


def _index_shard(tokenizer: Tokenizer | None, url: str) -> Receipt:
    path = index.sidecar(stat := storage.stat(url), ".idx")
    header = index.read_header(path) if path.exists() else None
    is_stale = header is None or header.size != stat.size or stat.modified_ns not in (0, header.modified_ns)
    if header is None or is_stale or (tokenizer and not index.tokens_path(stat, header, tokenizer).exists()):
        header = index.build_index(url, tokenizer, rebuild=is_stale)
    return receipt_of(stat, header)


def receipt_of(shard: storage.Stat, header: index.Header) -> Receipt:
    rejected = index.read_rejected(index.sidecar(shard, ".idx")) if header.rejected else []
    return Receipt(1, header.samples, [Rejected(shard.url, key, cause) for key, cause in rejected])


def _convert_chunk(
    reader: Reader, out: Path, job: str, tokenizer: Tokenizer | None, number: int, chunk: Chunk
) -> Receipt:
    def shard(part: int) -> Path:
        return out / (f"{number:06d}.tar" if part == 0 else f"{number:06d}_{part:03d}.tar")

    receipt_path = out / STATE / f"{job}-{number:06d}.json"
    done = read_json(receipt_path) if receipt_path.exists() else None
    if done is None or not all(shard(part).exists() for part in range(done["shards"])) or _media_appeared(done):
        rejected: list[Rejected] = []
        samples = _usable(reader.entries(chunk), number, rejected)
        for shards in count():
            if (first := next(samples, None)) is None:
                break
            with atomic_file(shard(shards)) as draft:
                write_shard(draft, _one_shard(first, samples))
        write_json(receipt_path, done := {"shards": shards, "rejected": rejected}, indent=None)
    indexed = [_index_shard(tokenizer, str(shard(part))) for part in range(done["shards"])]
    rejected = [*(Rejected(*row) for row in done["rejected"]), *(row for each in indexed for row in each.rejected)]
    return Receipt(len(indexed), sum(each.samples for each in indexed), rejected)


def _media_appeared(receipt: dict) -> bool:
    """As when an archive of images has been unpacked since."""
    causes = (Rejected(*row).cause for row in receipt["rejected"])
    return any(cause.endswith(MISSING) and Path(cause.removesuffix(MISSING)).exists() for cause in causes)


def _usable(entries: Iterable[Entry], chunk: int, rejected: list[Rejected]) -> Iterator[tuple[str, Record]]:
    for position, (file, row, record) in enumerate(entries):
        try:
            if isinstance(record, BadSample):
                raise record
            with guarded(-2 - position):  # apart from the positions that indexing uses
                for media in record.media:
                    probe(media)
        except BadSample as error:
            rejected.append(Rejected(file, row, str(error)))
        else:
            yield f"{chunk:06d}{position:06d}", record


def _one_shard(first: tuple[str, Record], rest: Iterator[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
    sample: tuple[str, Record] | None = first
    size = 0
    while sample:
        yield sample
        size += sum(file.size for media in sample[1].media for file in media.files)
        sample = next(rest, None) if size < SHARD_BYTES else None

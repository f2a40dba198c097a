"""The loader on one core, against a plain one, and video sampling against decord.

The plain loader streams the tar with the stock `webdataset`, and for each sample decodes with Pillow, resizes with
bicubic, normalises as floats, cuts patches and tokenises. Ours also checks each sample's CRC and builds whole packs.
"""

import argparse
import io
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import torch
import webdataset
from PIL import Image, ImageOps

from neo_train.config import DEFAULT_PROMPT, Data, Source, Train, VideoDecoder, Weighting
from neo_train.data import video
from neo_train.data.catalog import Catalog
from neo_train.data.images import resized_size
from neo_train.data.loader import PackBuilder
from neo_train.data.record import File
from neo_train.data.schedule import Cursor, Schedule
from neo_train.data.template import video_text
from neo_train.data.tokenizer import Tokenizer
from neo_train.model.patch_embed import MEAN, STD


def best_of(rounds: int, *functions: Callable[[], object]) -> list[float]:
    """Each function's shortest time. They take turns, so that a busy moment hits both."""

    def seconds(function: Callable[[], object]) -> float:
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    return np.min([[seconds(function) for function in functions] for _ in range(rounds)], axis=0).tolist()


def images(shard: Path, data: Data, tokenizer: Tokenizer) -> dict[str, float]:
    dataset = Catalog(tokenizer, None, shard.parent / "scratch").open(Source("data", str(shard), prompt=DEFAULT_PROMPT))
    train, build = Train(packs_per_step=10**6), PackBuilder(tokenizer, data, Weighting.sqrt, [DEFAULT_PROMPT])
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))

    def ours() -> None:
        step = Schedule([dataset], train, data, video_text(tokenizer), 0).step(Cursor())
        assert sum(len(build(pack, step.context).ids) for pack in step.packs) == dataset.samples

    def plain() -> None:
        for sample in webdataset.WebDataset(str(shard), shardshuffle=False):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(sample["jpg"])), in_place=False).convert("RGB")
            height, width = resized_size(image.height, image.width, data.min_pixels, data.max_pixels)
            pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BICUBIC)))
            pixels = pixels.permute(2, 0, 1).contiguous().float().div_(255).sub_(mean).div_(std)
            pixels.view(3, height // 16, 16, width // 16, 16).permute(1, 3, 0, 2, 4).reshape(-1, 768)
            tokenizer.encode(f"user\n\n{DEFAULT_PROMPT}\nassistant\n{sample['txt'].decode()}")

    seconds, plain_seconds = best_of(5, ours, plain)
    return {
        "per_s": dataset.samples / seconds,
        "baseline_per_s": dataset.samples / plain_seconds,
        "ratio": plain_seconds / seconds,
    }


def large_photos(photo: Path, shard: Path) -> Path:
    """Twelve-megapixel JPEGs, as phones take them: a real photo tiled, and every other one turned by EXIF."""
    tiled = Image.fromarray(np.tile(np.array(Image.open(photo).convert("RGB")), (4, 4, 1))[:3000, :4000])
    with webdataset.TarWriter(str(shard), encoder=False) as writer:
        for number in range(4):
            (exif := Image.Exif())[274] = (1, 6)[number % 2]
            tiled.save(file := io.BytesIO(), "JPEG", quality=90, exif=exif)
            writer.write({"__key__": str(number), "jpg": file.getvalue(), "txt": b"A photo."})
    return shard


def minute_of_720p(photo: Path, options: dict[str, str]) -> bytes:
    """A pan across a real photo, in H.264 at 30 frames a second."""
    pixels = np.tile(np.array(Image.open(photo).convert("RGB")), (2, 4, 1))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast", **options})
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.height, stream.codec_context.width = 720, 1280
        for number in range(1800):
            view = np.ascontiguousarray(pixels[number // 4 : number // 4 + 720, number : number + 1280])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def videos(content: bytes) -> dict[str, float]:
    import decord

    def theirs() -> None:
        reader = decord.VideoReader(io.BytesIO(content), num_threads=1)
        reader.get_batch([round(n * len(reader) / 32) for n in range(32)]).asnumpy()

    seconds, decord_seconds = best_of(
        2, lambda: list(video.sample(File.of("clip", content), 32, VideoDecoder.pyav)), theirs
    )
    return {"per_s": 1 / seconds, "baseline_per_s": 1 / decord_seconds, "ratio": decord_seconds / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path, help="a caption shard, as img2dataset writes them")
    parser.add_argument("photo", type=Path, help="a photo of at least 1000x750, to make the large photos and video")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-video", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = Tokenizer.named(arguments.tokenizer)

    def report(name: str, result: dict[str, float]) -> None:
        print(json.dumps({"input": name, **{key: round(value, 2) for key, value in result.items()}}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        shard, photos = (
            Path(shutil.copy(arguments.shard, folder)),
            large_photos(arguments.photo, Path(folder) / "photos.tar"),
        )
        report("captions", images(shard, Data(max_pixels=1024**2), tokenizer))
        report("large photos, to 1 megapixel", images(photos, Data(max_pixels=1024**2), tokenizer))
        report("large photos, at full size", images(photos, Data(), tokenizer))
    if not arguments.no_video:
        clips = {keyint: minute_of_720p(arguments.photo, {"g": keyint}) for keyint in ("250", "60")}
        for keyint, content in clips.items():
            report(f"video, a keyframe every {keyint} frames", videos(content))


if __name__ == "__main__":
    main()

"""Images and videos as people really have them."""

import io
import os
import struct
import zlib
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image, ImageOps

from neo_train.config import VideoDecoder
from neo_train.data import images, video
from neo_train.data.record import File, Kind, Shape
from neo_train.data.shards import open_shard
from neo_train.data.workers import Pool
from neo_train.errors import BadSample
from tests.helpers import frame_number, image_bytes, video_bytes


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return File.of(f"a.{format}", file.getvalue())


def on_disk(path):
    return File.of(path.name, path.read_bytes())


def decoded(file):
    pixels = images.decode(file)
    assert pixels.dtype == np.uint8 and pixels.shape == (*images.probe(file)[1:3], 3)
    return pixels


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied(format, orientation):
    (exif := Image.Exif())[274] = orientation
    file = saved(Image.open(io.BytesIO(image_bytes(40, 60))), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file.read()))).convert("RGB")
    assert np.array_equal(decoded(file), upright)
    for height, width in ((32, 64), (64, 32), (32, 32), upright.size[::-1]):
        expected = np.array(upright.resize((width, height), Image.Resampling.BICUBIC), int)
        assert np.abs(images.resize(decoded(file), height, width).numpy() - expected).max() <= 2


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 200, 128)), "WEBP", {"lossless": True}, (127, 127, 227)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("P", (8, 8), 0), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 0x4000), "PNG", {}, (64, 64, 64)),
        (Image.new("I;16", (8, 8), 0x4000), "TIFF", {}, (64, 64, 64)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("L", (8, 8), 99), "JPEG", {}, (99, 99, 99)),
        (Image.new("1", (8, 8), 1), "BMP", {}, (255, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb_on_white(image, format, options, colour):
    assert np.abs(decoded(saved(image, format, **options)) - np.array(colour)).max() <= 1


def test_real_odd_images(samples):
    upright, turned = (decoded(on_disk(samples / f"Landscape_{n}.jpg")).astype(int) for n in (1, 6))
    assert np.abs(upright - turned).mean() < 5  # each shows its own digit
    assert decoded(on_disk(samples / "Portrait_6.jpg")).shape == (1800, 1200, 3)
    assert 100 < decoded(on_disk(samples / "basn0g16.png")).mean() < 180
    for name in ("basn4a16.png", "basn6a08.png", "tbbn3p08.png"):
        assert decoded(on_disk(samples / name))[0, 0].tolist() == [255, 255, 255]
    for name in ("pil_sample_cmyk.jpg", "sugarshack.mpo"):
        assert np.array_equal(decoded(on_disk(samples / name)), Image.open(samples / name).convert("RGB"))
    assert decoded(on_disk(samples / "iss634.gif")).std() > 10


def test_resized_photos_stay_within_two_grey_levels_of_pillow(samples):
    with open_shard(samples / "cc12m-train-0000.tar", "") as shard:
        files = [File.of("a.jpg", sample.members["jpg"].read()) for sample in shard]
    for file in [
        *files,
        *(on_disk(samples / name) for name in ("Landscape_1.jpg", "Landscape_6.jpg", "Portrait_6.jpg")),
    ]:
        for max_pixels in (256**2, 1024**2):
            height, width = images.resized_size(*images.probe(file)[1:3], 256**2, max_pixels)
            expected = (
                ImageOps.exif_transpose(Image.open(io.BytesIO(file.read())))
                .convert("RGB")
                .resize((width, height), Image.Resampling.BICUBIC)
            )
            assert (
                np.abs(images.resize(images.decode(file), height, width).numpy() - np.array(expected, int)).max() <= 2
            )


def test_damaged_and_giant_images_are_refused():
    jpeg, png = image_bytes(256, 256, format="JPEG"), bytearray(image_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    for content, cause in (
        (jpeg[:-900], "truncated"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (bytes(png), "limit"),
    ):
        with pytest.raises(BadSample, match=cause):
            images.decode(File.of("a", content))
    assert images.decode(File.of("a", jpeg[:-2] + b"harmless" + jpeg[-2:])).shape == (256, 256, 3)


QUIET_X265 = {"x265-params": "keyint=12:log-level=none"}
FORMATS = {
    "h264": {"options": {"g": "12", "bf": "3"}},
    "h264 open GOP": {"options": {"x264-params": "keyint=12:min-keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "h264 gradual refresh": {"options": {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"}},
    "hevc": {"codec": "libx265", "options": QUIET_X265},
    "av1": {"codec": "libsvtav1", "options": {"g": "12"}},
    "webm": {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "12"}},
    "mkv": {"container": "matroska", "options": {"g": "12", "bf": "3"}},
    "ts": {"container": "mpegts", "options": {"g": "12", "bf": "3"}},
    "avi": {"container": "avi", "codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "avi h264": {"container": "avi", "options": {"g": "12", "bf": "3"}},
    "flv": {"container": "flv", "options": {"g": "12", "bf": "3"}},
    "gif": {"container": "gif", "codec": "gif"},
}


def frames_of(content, count, decoder):
    return np.array([frame for _, frame in video.sample(File.of("a", content), count, decoder)], int)


def sampled(file, count, decoder=VideoDecoder.pyav):
    return [(round(time_s, 3), frame_number(frame)) for time_s, frame in video.sample(file, count, decoder)]


@pytest.mark.parametrize("name", FORMATS)
def test_the_right_frames_come_with_their_times(name):
    file = File.of(name, video_bytes(60, 10, **FORMATS[name]))
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
    assert video.probe(file) == Shape(Kind.video, 64, 128, 60, 6000)
    for count in (1, 4, 7, 13, 60):
        numbers = [int(np.ceil(60 * i / count - 0.5)) for i in range(count)]
        assert sampled(file, count) == [(number / 10, number) for number in numbers]


def test_a_variable_rate_gives_real_times_and_no_frame_twice():
    file = File.of("a.mp4", video_bytes(8, times_ms=[0, 100, 200, 300, 400, 5000, 5100, 9000], options={"bf": "0"}))
    assert sampled(file, 3) == [(0, 0), (5, 5), (5.1, 6)]
    assert [number for _, number in sampled(file, 8)] == list(range(8))


@pytest.mark.parametrize("seed", range(30))
def test_chosen_frames_are_distinct_and_in_order(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.exponential(size=rng.integers(1, 40)) ** 4)
    chosen = video.evenly_spaced(times - times[0], times[-1], count := int(rng.integers(1, len(times) + 1)))
    assert len(chosen) == count and chosen == sorted(set(chosen)) and chosen[0] == 0 and chosen[-1] < len(times)


def test_real_rotated_and_reordered_videos(samples):
    import av

    for name, turn in (
        ("video_90.mov", Image.Transpose.ROTATE_270),
        ("video_270.mov", Image.Transpose.ROTATE_90),
        ("unordered.mov", None),
    ):
        with av.open(samples / name) as container:
            stored = [frame.to_image() for frame in container.decode(video=0)]
        expected = np.array([image.transpose(turn) if turn else image for image in stored])
        file = on_disk(samples / name)
        assert video.probe(file)[1:4] == (*expected.shape[1:3], len(stored))
        assert np.array_equal([frame for _, frame in video.sample(file, len(stored), VideoDecoder.pyav)], expected)


@pytest.mark.parametrize("name", ["hevc", "h264 open GOP", "ts", "avi", "avi h264", "av1", "gif"])
def test_decord_refuses_what_it_would_misread(name):
    with pytest.raises(BadSample, match="video_decoder=pyav"):
        sampled(File.of(name, video_bytes(60, 10, **FORMATS[name])), 7, VideoDecoder.decord)


@pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
def test_decord_reads_the_rest_as_pyav_does(samples):
    files = [File.of(name, video_bytes(60, 10, **FORMATS[name])) for name in ("h264", "mkv", "webm")]
    files += [on_disk(samples / name) for name in ("video_90.mov", "video_270.mov", "unordered.mov")]

    with Pool(frames_of, 1) as pool:  # importing decord here could crash other libraries
        for file in files:
            arguments = file.read(), min(13, video.probe(file).frames)
            ours, theirs = frames_of(*arguments, VideoDecoder.pyav), pool.call(*arguments, VideoDecoder.decord)
            assert np.abs(ours - theirs).mean((1, 2, 3)).max() < 3, file.name


def test_damaged_endless_and_indirect_videos_are_refused(tmp_path):
    (tmp_path / "other.mp4").write_bytes(whole := video_bytes())
    cases = {
        whole[: len(whole) // 2]: "cannot be decoded",
        b"": "cannot be decoded",
        f"ffconcat version 1.0\nfile '{tmp_path}/other.mp4'\n".encode(): "cannot be decoded",
        video_bytes(2, container="matroska", times_ms=[0, 13 * 3_600_000]): "the limit is 12",
    }
    for content, cause in cases.items():
        with pytest.raises(BadSample, match=cause):
            video.probe(File.of("a.mp4", content))


def test_a_videos_tags_need_not_be_utf_8():
    content = video_bytes(container="matroska")
    assert b"Lavf" in content and video.probe(File.of("a.mkv", content.replace(b"Lavf", b"caf\xe9"))).frames == 20

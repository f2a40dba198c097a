"""Frames and their real times from a video file.

The file is demuxed once, which is cheap. Only the packets that the chosen frames depend on are decoded.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from neo_train.config import VideoDecoder
from neo_train.data.record import MAX_VIDEO_S, File, Kind, Shape, check_size
from neo_train.errors import BadSample, UserError

if TYPE_CHECKING:
    import av

SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".ts",
    ".mts",
    ".mpg",
    ".mpeg",
    ".flv",
    ".wmv",
    ".ogv",
    ".3gp",
}
# Playlist formats are left out: they would open other files and addresses.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif,apng"
TIMED_CONTAINERS = {"mov", "matroska", "mpegts"}  # each of their packets states when its frame is shown


@dataclass
class _Clip:
    container: str
    stream: "av.VideoStream"
    packets: list["av.Packet"]  # in decoding order, from the first keyframe
    stamps: list[int]  # of the frames, in showing order and the stream's time base
    packet_of: dict[int, int] | None  # by stamp; None where only decoding tells which packet holds which frame
    times_s: np.ndarray
    duration_s: float


def probe(file: File) -> Shape:
    with _demuxed(file.name, file.read()) as clip:
        frame = next(_decoded(clip, clip.packets), None)
        if frame is None:
            raise BadSample(f"{file.name} has no frame that decodes")
        height, width = frame.height, round(frame.width * (clip.stream.sample_aspect_ratio or 1))
        if _quarter_turns(frame) % 2:
            height, width = width, height
        return Shape(Kind.video, height, width, len(clip.stamps), max(1, round(clip.duration_s * 1000)))


def sample(file: File, count: int, decoder: VideoDecoder) -> Iterator[tuple[float, np.ndarray]]:
    """`count` evenly spaced frames: each one's time in seconds and its upright uint8 [height, width, 3]."""
    content = file.read()
    with _demuxed(file.name, content) as clip:
        chosen = evenly_spaced(clip.times_s, clip.duration_s, count)
        if decoder == VideoDecoder.decord:
            pictures = _with_decord(file.name, content, clip, chosen)
        else:
            frames = _by_seeking(clip, chosen) if clip.packet_of else _by_counting(clip, chosen)
            pictures = (np.rot90(frame.to_ndarray(format="rgb24"), _quarter_turns(frame)) for frame in frames)
        for number in chosen:
            picture = next(pictures, None)
            if picture is None:
                raise BadSample(f"{file.name}: frame {number} of {len(clip.stamps)} does not decode")
            yield float(clip.times_s[number]), picture


def evenly_spaced(times: np.ndarray, duration: float, count: int) -> list[int]:
    """The frames nearest to `count` even moments. Where two moments share a frame, one moves to a neighbour."""
    order = np.arange(count)
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, order * duration / count)
    return (np.minimum(np.maximum.accumulate(nearest - order), len(times) - count) + order).tolist()


@contextmanager
def _demuxed(name: str, content: bytes) -> Iterator[_Clip]:
    import av

    try:
        options = {"format_whitelist": CONTAINERS}
        with av.open(io.BytesIO(content), "r", container_options=options) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise BadSample(f"{name} has no video stream that FFmpeg decodes")
            check_size(name, stream.codec_context.height, stream.codec_context.width)
            _check_duration(name, (container.duration or 0) / av.time_base)
            stream.codec_context.thread_count = 1  # there is a worker for each core already
            packets = [packet for packet in container.demux(stream) if packet.size]
            yield _timeline(name, container.format.name.partition(",")[0], stream, packets)
    except av.FFmpegError as error:
        raise BadSample(f"{name} cannot be decoded as a video: {error.strerror}") from None


def _timeline(name: str, container: str, stream: "av.VideoStream", packets: list["av.Packet"]) -> _Clip:
    if container == "mov" and (
        any(packet.is_corrupt for packet in packets) or len(packets) < len(stream.index_entries)
    ):
        raise BadSample(f"{name} is cut short")
    packets = packets[next((i for i, packet in enumerate(packets) if packet.is_keyframe), len(packets)) :]
    if not packets or stream.time_base is None:
        raise BadSample(f"{name} has no keyframe")
    shown = {packet.pts: i for i, packet in enumerate(packets) if packet.pts is not None}
    packet_of = None
    if container in TIMED_CONTAINERS and len(shown) == len(packets):
        # An edit list hides some frames, and those shown before the first keyframe cannot be decoded.
        first = packets[0].pts or 0
        packet_of = {stamp: i for stamp, i in shown.items() if stamp >= first and not packets[i].is_discard}
        stamps = sorted(packet_of)
    else:
        stamps = sorted(stamp for p in packets if (stamp := p.pts if p.dts is None else p.dts) is not None)
    if not stamps or (packet_of is None and len(stamps) < len(packets)):
        raise BadSample(f"{name} has frames with no time; convert it to MP4")
    times_s = (np.array(stamps) - stamps[0]) * float(stream.time_base)
    last = packets[packet_of[stamps[-1]] if packet_of else -1]
    last_s = float(last.duration * stream.time_base) if last.duration else times_s[-1] / max(1, len(stamps) - 1)
    _check_duration(name, times_s[-1])
    return _Clip(container, stream, packets, stamps, packet_of, times_s, times_s[-1] + last_s)


def _check_duration(name: str, seconds: float) -> None:
    if seconds > MAX_VIDEO_S:
        raise BadSample(f"{name} lasts {seconds / 3600:.1f} hours; the limit is {MAX_VIDEO_S // 3600}")


def _quarter_turns(frame: "av.VideoFrame") -> int:
    return round(frame.rotation / 90) % 4


def _decoded(clip: _Clip, packets: list["av.Packet"], wanted: set[int] | None = None) -> Iterator["av.VideoFrame"]:
    """Decode from a keyframe. With `wanted` stamps, frames that no other frame refers to may be left out."""
    codec = clip.stream.codec_context
    codec.flush_buffers()
    may_skip = wanted is not None and codec.name in ("h264", "hevc")
    for packet in packets:
        codec.skip_frame = "NONREF" if may_skip and packet.pts not in (wanted or ()) else "DEFAULT"
        yield from codec.decode(packet)
    yield from codec.decode(None)


def _by_counting(clip: _Clip, chosen: list[int]) -> Iterator["av.VideoFrame"]:
    wanted = set(chosen)
    return (frame for number, frame in enumerate(_decoded(clip, clip.packets)) if number in wanted)


def _by_seeking(clip: _Clip, chosen: list[int]) -> Iterator["av.VideoFrame"]:
    assert clip.packet_of
    # The keyframe is found by time: in an open GOP, frames stored after one may be shown before it.
    keyframes = sorted((packet.pts, i) for i, packet in enumerate(clip.packets) if packet.is_keyframe)
    key_stamps = np.array([stamp for stamp, _ in keyframes])
    stamps_after: dict[int, list[int]] = {}
    for stamp in (clip.stamps[number] for number in chosen):
        stamps_after.setdefault(keyframes[np.searchsorted(key_stamps, stamp, "right") - 1][1], []).append(stamp)

    for keyframe, missing in stamps_after.items():
        stop = max(clip.packet_of[stamp] for stamp in missing) + 1
        # Some keyframes refresh the picture only gradually, and then give no frames at first.
        for first, wanted in ((keyframe, set(missing)), (0, None)):
            for frame in _decoded(clip, clip.packets[first:stop], wanted) if missing else ():
                if missing and frame.pts == missing[0]:
                    del missing[0]
                    yield frame
        if missing:
            return


def _with_decord(name: str, content: bytes, clip: _Clip, chosen: list[int]) -> Iterator[np.ndarray]:
    codec = clip.stream.codec_context.codec.canonical_name
    is_plain = clip.container in ("mov", "matroska") and len(clip.packet_of or ()) == len(clip.packets)
    key_stamps = np.maximum.accumulate([(p.pts or 0) if p.is_keyframe else -np.inf for p in clip.packets])
    has_open_gop = any((packet.pts or 0) < key for packet, key in zip(clip.packets, key_stamps, strict=True))
    if codec not in ("h264", "vp8", "vp9") or not is_plain or has_open_gop:
        kind = f"{'open-GOP ' if has_open_gop else ''}{codec} in {clip.container}"
        raise BadSample(f"{name} is {kind}, which decord may misread; use data.video_decoder=pyav")
    try:
        import decord
    except ImportError:
        raise UserError('data.video_decoder=decord needs the extra: pip install ".[decord]"') from None
    try:
        reader = decord.VideoReader(io.BytesIO(content), num_threads=1)
        yield from reader.get_batch(chosen).asnumpy()
    except (decord.DECORDError, RuntimeError, IndexError) as error:
        raise BadSample(f"{name} cannot be decoded by decord: {str(error).splitlines()[0]}") from None

"""Made-up media and data sets, and ways to run the product as a user does."""

import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from neo_train import cli
from neo_train.data.record import File, Kind, Media, Record, Role, Turn
from neo_train.data.shards import write_shard
from neo_train.model.patch_embed import MEAN, STD

ROOT = Path(__file__).parent.parent
CONFORMANCE = ROOT / "tests" / "conformance"
CHECKPOINT = CONFORMANCE / "checkpoint"
EXPECTED = json.loads((CONFORMANCE / "expected.json").read_text())


def image_bytes(height=64, width=64, seed=0, format="PNG", **options):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR).save(
        file := io.BytesIO(), format, **options
    )
    return file.getvalue()


def image(height=64, width=64, seed=0):
    return Media(Kind.image, (File.of("image.png", image_bytes(height, width, seed)),))


def harness_inputs(pictures):
    """`pixel_values` in bf16 and `grid_hw`, as lmms-eval makes them of uint8 [height, width, 3] tensors."""
    if not pictures:
        return None, None
    normalised = [(picture / 255 - torch.tensor(MEAN)) / torch.tensor(STD) for picture in pictures]
    patches = [x.unfold(0, 16, 16).unfold(1, 16, 16) for x in normalised]
    return torch.cat([x.reshape(-1, 768) for x in patches]).bfloat16(), torch.tensor([x.shape[:2] for x in patches])


def numbered_frame(number, height=64, width=128):
    """Eight black or white bars that spell the number in binary, which survives any codec."""
    bits = (number >> np.arange(8)) & 1
    return np.broadcast_to((255 * bits).astype(np.uint8).repeat(width // 8)[None, :, None], (height, width, 3)).copy()


def frame_number(picture):
    bars = np.asarray(picture, float).mean((0, 2)).reshape(8, -1).mean(1)
    return int(((bars > 127) << np.arange(8)).sum())


def video_bytes(frames=20, fps=10, container="mp4", codec="libx264", times_ms=None, options=None):
    import av

    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, fps, options=options or {})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 128, "rgb8" if codec == "gif" else "yuv420p"
        if times_ms:
            context.time_base = Fraction(1, 1000)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")
            frame.pts, frame.time_base = (
                (times_ms[number], Fraction(1, 1000)) if times_ms else (number, Fraction(1, fps))
            )
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    # Under root, SVT-AV1 makes its caller a real-time task. Later tests' processes would inherit that and starve.
    if codec == "libsvtav1":
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def video(**options):
    return Media(Kind.video, (File.of("clip.mp4", video_bytes(**options)),))


def dialogue(name, question, answer="Yes."):
    parts = tuple(question) if isinstance(question, list) else (question,)
    return Record(name, (Turn(Role.user, parts), Turn(Role.assistant, (answer,))))


def conversations(count, seed=0, prefix="s"):
    rng = np.random.default_rng(seed)
    for n in range(count):
        pictures = [image(*(32 * rng.integers(2, 5, 2)).tolist(), seed=n + i) for i in range(n % 3)]
        yield dialogue(f"{prefix}{n}", [*pictures, f"What is {n}?"], "It is " + "a tan " * int(rng.integers(1, 8)))


def write_shards(folder, records, shards=1):
    records = list(records)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        write_shard(folder / f"{number:03d}.tar", ((f"{i:05d}", r) for i, r in enumerate(records[number::shards])))
    return folder


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*words):
    """A command, in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = cli.main([str(word) for word in words])
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def succeed(*words):
    result = run(*words)
    assert result.code == 0, result.err
    return result


def fail(*words):
    result = run(*words)
    assert result.code == 1, result.out + result.err
    return result.err


def settings(run_dir, data, *overrides):
    """A quick fp32 run of the conformance checkpoint. Later overrides replace earlier ones."""
    chosen = [
        "stage=sft", "model=tiny", f"init_from={CHECKPOINT}", "model.pre_buffer_layers=1", f"run.dir={run_dir}",
        f"data.shards={data}", "data.min_pixels=4096", "data.max_pixels=40960", "data.workers=0", "train.steps=4",
        "train.pack_tokens=256", "train.packs_per_step=2", "optim.lr=1e-3", "engine.precision=fp32", *overrides,
    ]  # fmt: skip
    return list({override.partition("=")[0]: override for override in chosen}.values())


def train(run_dir, data, *overrides):
    return succeed("train", *settings(run_dir, data, *overrides))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(command, env):
    """The caller waits for it or kills it. Its stderr goes to a file, since a full pipe would stall it."""
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`finish` closes it)
    process = subprocess.Popen(list(map(str, command)), env=env, cwd=ROOT, stderr=log)
    process.log = log
    return process


def loopback():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    return {**os.environ, **meeting, "OMP_NUM_THREADS": "1"}


def start_ranks(ranks, *words, module="neo_train", env=None):
    """One process a rank, as a launcher would start them."""
    shared = {**loopback(), "WORLD_SIZE": str(ranks), **(env or {})}
    command = [sys.executable, "-m", module, *words]
    return [start(command, {**shared, "RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(ranks)]


def finish(processes, timeout_s=300):
    results = []
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout_s)
        code = process.poll()
        process.kill()
        with process.log as log:
            log.seek(0)
            results.append(SimpleNamespace(err=log.read(), code=code))
    assert all(result.code is not None for result in results), results
    return results


def on_ranks(ranks, commands, tmp_path):
    """Several `train` commands in one job, which saves starting the processes for each."""
    (script := tmp_path / "commands.json").write_text(json.dumps(commands))
    results = finish(start_ranks(ranks, script, module="tests.many_runs"))
    assert all(result.code == 0 for result in results), "".join(result.err for result in results)
    return results[0].err


def metrics(run_dir, name="loss", stage="sft"):
    return [row[name] for row in read_lines(Path(run_dir) / stage / "metrics.jsonl")]


def final_weights(run_dir, stage="sft"):
    return load_file(Path(run_dir) / stage / "final" / "model.safetensors")

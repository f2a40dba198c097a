"""The command line. Results go to stdout and progress to stderr. Heavy imports wait until a command needs them."""

import argparse
import base64
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from neo_train.config import DEFAULT_PROMPT, MAX_ANSWER_TOKENS, Precision
from neo_train.errors import UserError

# Large tensors in host memory take huge pages, which makes a new one 6 times cheaper. torch reads this on import.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}

log = logging.getLogger("neo_train")


def main(argv: Sequence[str] | None = None) -> int:
    # The deepspeed launcher puts --local_rank in front of the command, and also sets LOCAL_RANK.
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not word.startswith("--local_rank=")]
    if len(words) == 1 and words[0].startswith("--base64="):  # from launch/deepspeed.sh
        words = os.fsdecode(base64.b64decode(words[0].removeprefix("--base64="))).split("\0")[:-1]
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow a flag
        arguments.overrides += rest
    _log_to_stderr()
    os.environ.update({**ENVIRONMENT, **os.environ})
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # as in `score ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neo-train", description="Train NEO-ov, a vision-language model with no vision encoder."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], name: str = "") -> argparse.ArgumentParser:
        subparser = commands.add_parser(name or run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    def add_overrides(subparser: argparse.ArgumentParser, example: str) -> None:
        subparser.add_argument("overrides", nargs="*", metavar="NAME=VALUE", help=f"for example: {example}")
        subparser.add_argument("--config-dir", type=Path, help="a folder with your own stage/, model/ or mixtures/")

    add = command(demo).add_argument
    add("--out", type=Path, default=Path("runs/demo"), help="default: %(default)s")
    add("--seed", type=_at_least(0), default=0)

    add = command(prepare).add_argument
    add("source", help="a file, folder, glob or brace pattern")
    add("--out", type=Path, help="the folder for the shards; without it, existing shards are indexed in place")
    add("--tokenizer", help="the backbone or checkpoint that will train on them, to count text tokens now")
    add("--recipe", help="a name in data_recipes/sources, or a YAML file like those")
    add("--media-root", type=Path, help="where media paths start; default: each file's own folder")
    add("--workers", type=_at_least(0), help="default: all cores")

    add_overrides(subparser := command(inspect), "DATA stage=sft init_from=CHECKPOINT")
    subparser.add_argument("--out", type=Path, default=Path("inspect.html"), help="default: %(default)s")

    add_overrides(subparser := command(train), "stage=sft init_from=CHECKPOINT data.shards=DATA run.dir=runs/mine")
    subparser.add_argument("--cfg", action="store_true", help="print the resolved config and exit")

    add_overrides(subparser := command(plan), "stage=midtrain model=neo_9b data.root=/data")
    add = subparser.add_argument
    add("--gpu", default="H100", help="such as A100, H200 or RTX4090; default: %(default)s")
    add("--gpus", type=_at_least(1), default=8, help="default: %(default)s")
    add(
        "--image-size",
        type=_sizes(2),
        action="append",
        default=[],
        metavar="WIDTHxHEIGHT",
        help="show its tokens and cost",
    )
    add("--video-size", type=_sizes(3), action="append", default=[], metavar="WIDTHxHEIGHTxSECONDS", help="the same")
    add("--json", action="store_true")

    add = command(report).add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="several are overlaid")
    add("--out", type=Path, default=Path("report.html"), help="default: %(default)s")

    add = command(score).add_argument
    add("checkpoint", help="a folder or hub id")
    add("data", help="shards, or any file that `prepare` reads")
    add("--caption-prompt", default=DEFAULT_PROMPT, help="the question before a caption; default: %(default)s")
    add("--media-root", type=Path, help="where media paths start; default: each file's own folder")

    add = command(chat).add_argument
    add("checkpoint", help="a folder or hub id")
    add("--prompt", help="may place media with <image> and <video>; without it, stdin's lines are a conversation")
    add("--image", action="append", default=[], metavar="FILE")
    add("--video", action="append", default=[], metavar="FILE")
    add("--system", default="", help="a system turn")
    add("--max-new-tokens", type=int, default=256, help="default: %(default)s")
    add("--temperature", type=float, help="default: greedy, or 1 with --top-p or --top-k")
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--repetition-penalty", type=float, default=1.0)
    add("--seed", type=int)
    add("--json", action="store_true", help="print text and token_ids")

    add = command(evaluate, "eval").add_argument
    add("checkpoint", help="a folder or hub id")
    add("tasks", nargs="+", metavar="TASK", help="a table of questions, or data whose last answers are the truth")
    add("--out", type=Path, help="default: eval/ beside a run's final/, and otherwise eval/CHECKPOINT")
    add("--blind", action="store_true", help="leave out the images and videos")
    add("--limit", type=_at_least(1), help="the most questions of each task, drawn at random")
    add("--media-root", type=Path, help="where media paths start; default: each file's own folder")
    add("--system", default="", help="a system turn")
    add("--max-new-tokens", type=int, default=MAX_ANSWER_TOKENS, help="default: %(default)s")

    add = command(export).add_argument
    add("step", type=Path, help="RUN/STAGE/checkpoints/step-N, or RUN/STAGE for the newest")
    add("--out", type=Path, required=True, help="a new folder")
    add("--precision", type=Precision, choices=list(Precision), help="default: the run's")
    return parser


def demo(arguments: argparse.Namespace) -> None:
    """Train a tiny model through all three stages on drawn data, with no network."""
    from neo_train.demo.run import run_demo

    run_demo(arguments.out.expanduser().absolute(), arguments.seed)


def prepare(arguments: argparse.Namespace) -> None:
    """Turn your data into indexed WebDataset shards."""
    from neo_train.data.workers import start_server

    if arguments.workers != 0:
        start_server()

    from neo_train.data.prepare import run_prepare

    summary = run_prepare(
        arguments.source, arguments.out, arguments.tokenizer, arguments.recipe, arguments.media_root, arguments.workers
    )
    print(summary)
    if not summary.samples:
        raise UserError(f"{arguments.source} has no usable sample.")


def inspect(arguments: argparse.Namespace) -> None:
    """Show what a stage will make of its data. It takes train's overrides, and DATA stands for data.shards=DATA."""
    from neo_train.compose import load_config, sources_of

    overrides = [word if re.match(r"[+~]*[\w.]+=", word) else f"data.shards={word}" for word in arguments.overrides]
    if sum(word.startswith("data.shards=") for word in overrides) > 1:
        raise UserError("Give one DATA. If the shell expanded a pattern, put it in quotes.")
    config = load_config(["stage=sft", "run.dir=unused", *overrides], arguments.config_dir)

    from neo_train.data.inspect import run_inspect
    from neo_train.train.start import describe_without_weights

    description, tokenizer_name = describe_without_weights(config)
    print(*run_inspect(config, sources_of(config), arguments.out, tokenizer_name, description.arch.views), sep="\n\n")
    log.info(f"{arguments.out} shows samples as the model sees them.")


def train(arguments: argparse.Namespace) -> None:
    """Run one stage, or resume it."""
    from neo_train.compose import load_config, to_yaml
    from neo_train.data.workers import start_server
    from neo_train.train.guards import Clock

    if arguments.cfg:
        overrides = [word for word in arguments.overrides if word != "job"]  # Hydra's own flag is `--cfg job`
        print(to_yaml(load_config(["run.dir=RUN", *overrides], arguments.config_dir)), end="")
        return
    config = load_config(arguments.overrides, arguments.config_dir)
    with (clock := Clock(config)).catching_signals():
        if config.data.workers != 0:
            start_server()

        from neo_train.train.stage import run_stage

        gc.freeze()  # or each full collection walks all that was imported, while the other ranks wait
        run_stage(config, clock)


def plan(arguments: argparse.Namespace) -> None:
    """Show what a stage will need and cost, with no GPU and no weights. It takes train's overrides."""
    from neo_train.compose import load_config

    config = load_config(["run.dir=unused", *arguments.overrides], arguments.config_dir)

    from neo_train.data.record import Kind, Shape
    from neo_train.plan.run import as_text, make_plan

    media = [Shape(Kind.image, height, width) for width, height in arguments.image_size]
    media += [Shape(Kind.video, height, width, 30 * s, 1000 * s) for width, height, s in arguments.video_size]
    figures = make_plan(config, arguments.gpu, arguments.gpus, media)
    print(json.dumps(figures) if arguments.json else as_text(figures).rstrip())


def report(arguments: argparse.Namespace) -> None:
    """Write the losses, speed, restarts and scores of runs as one HTML page."""
    from neo_train.report.page import write_report

    write_report(arguments.runs, arguments.out)
    print(arguments.out)


def score(arguments: argparse.Namespace) -> None:
    """Print each sample's negative log-likelihood as a line of JSON."""
    from neo_train.infer.score import score_data

    for result in score_data(arguments.checkpoint, arguments.data, arguments.caption_prompt, arguments.media_root):
        print(json.dumps(result._asdict()))


def chat(arguments: argparse.Namespace) -> None:
    """Answer a question about images or a video, or hold a conversation."""
    from neo_train.infer import Chat, Conversation, Question, Sampling
    from neo_train.infer.chat import asking

    sampling = Sampling(**{field.name: getattr(arguments, field.name) for field in fields(Sampling)})
    media = arguments.image, arguments.video
    with asking():  # a missing file should not wait for the weights
        Question(arguments.prompt or "", *media).record()
    conversation = Conversation(Chat.load(arguments.checkpoint, arguments.system))
    if is_typed := arguments.prompt is None and sys.stdin.isatty():
        log.info("Type a question on each line. Ctrl-D ends the conversation.")
    for prompt in filter(None, map(str.strip, sys.stdin)) if arguments.prompt is None else [arguments.prompt]:
        try:
            for piece in conversation.stream(prompt, *media, sampling):
                print("" if arguments.json else piece, end="", flush=True)
        except UserError as error:
            if not is_typed:
                raise
            log.warning(error)
            continue
        print(json.dumps(conversation.replies[-1]._asdict()) if arguments.json else "", flush=True)
        media = [], []


def evaluate(arguments: argparse.Namespace) -> None:
    """Score a checkpoint on tasks. It resumes, and a launcher spreads it over ranks."""
    from neo_train.evaluation.run import run_eval
    from neo_train.evaluation.tasks import read_tasks
    from neo_train.infer import Sampling

    sampling = Sampling(arguments.max_new_tokens)
    tasks = [task.at_most(arguments.limit) for task in read_tasks(arguments.tasks, arguments.media_root)]
    run_eval(arguments.checkpoint, tasks, arguments.out, sampling, arguments.system, arguments.blind)


def export(arguments: argparse.Namespace) -> None:
    """Write a saved step as a checkpoint in the released layout."""
    from neo_train.train.export import run_export

    print(f"Wrote {run_export(arguments.step, arguments.out, arguments.precision)} as {arguments.out}.")


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


def _sizes(count: int) -> Callable[[str], list[int]]:
    def sizes(text: str) -> list[int]:
        if not re.fullmatch("x".join([r"[1-9]\d{0,5}"] * count), text.lower()):
            raise argparse.ArgumentTypeError(f"must be like {'x'.join(['1280', '720', '60'][:count])}")
        return list(map(int, text.lower().split("x")))

    return sizes


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if os.environ.get("RANK", "0") == "0":
            tqdm.write(("warning: " if record.levelno > logging.INFO else "") + record.getMessage(), sys.stderr)


def _log_to_stderr() -> None:
    log.handlers, log.propagate = [_AboveProgressBar()], False
    log.setLevel(logging.INFO)

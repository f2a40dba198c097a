"""Our parsers on damaged input: each gives a result or a `UserError`, and never another exception."""

import json
import random
from contextlib import suppress

import pyarrow.parquet
import pytest
import yaml

from neo_train.compose import load_config
from neo_train.data.readers import Reader
from neo_train.errors import UserError
from neo_train.evaluation.answers import Choice, Exact, Region, YesNo
from neo_train.evaluation.tasks import read_tasks
from neo_train.recipes import load_recipe
from tests.helpers import image_bytes, write_lines, write_tar

TURNS = [{"from": "human", "value": "<image>\nQ <ref-object>"}, {"from": "gpt", "value": "A <bbox>"}]
TYPED = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}, {"role": "assistant", "content": "A"}]
ROWS = [
    {"id": 1, "image": "a.png", "conversations": TURNS, "objects": {"ref": ["x"], "bbox": [[1, 2, 3, 4]]}},
    {"messages": TYPED, "system": "S", "video": ["a.png", "a.png"], "rejected_response": "B"},
    {"images": ["a.png", None], "texts": [None, "T"]},
    {"images": [{"path": "a.png", "bytes": None}], "texts": [{"user": "Q", "assistant": "A"}]},
    {"image": "a.png", "prompt": TYPED[:1], "chosen": TYPED[1:], "rejected": {"role": "assistant", "content": "B"}},
    {
        "index": 1,
        "g_index": 1,
        "image": "a.png",
        "question": "<image 1>",
        "options": ["x", "y"],
        "answer": "A",
        "hint": "H",
    },
    {"image": "a.png", "question": "Q", "bbox": [1, 2, 3, 4], "width": 9, "height": 9, "category": "c", "split": "s"},
    {"video": "a.png", "prefix": "", "text": "Q", "label": "yes", "A": "yes", "B": "no"},
]
ODD = [
    None,
    "",
    " ",
    0,
    -1,
    1e400,
    10**30,
    True,
    [],
    {},
    [[]],
    [None],
    [{}],
    {"a": 1},
    "[",
    "[1]",
    "{}",
    "\0",
    "\ud800",
]
ODD += ["<image>", "<video>", "data:;base64,!", "a.png", ["a.png"], ".", "x" * 300, TURNS, TYPED, {"bytes": 1}]


def mutated(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.85:
        name = rng.choice([*value, rng.choice(list(rng.choice(ROWS)))])
        return {**value, name: mutated(value.get(name), rng)}
    if isinstance(value, list) and value and rng.random() < 0.7:
        place = rng.randrange(len(value))
        return [*value[:place], *[mutated(value[place], rng)] * rng.choice([0, 1, 1, 2]), *value[place + 1 :]]
    return rng.choice(ODD)


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(min(len(content), 2200) + 1)
        content[place : place + rng.choice([0, 1, 1, 5, 9999])] = rng.choice(
            [b"", *(bytes([b]) for b in b'",\t\n\r\0\xff[{9')]
        )
    return bytes(content)


def read_both_ways(path):
    with suppress(UserError):
        list(Reader().read(str(path)))
    with suppress(UserError):
        read_tasks([str(path)])


@pytest.mark.parametrize("number", range(len(ROWS)))
def test_rows_with_odd_values(tmp_path, number):
    (tmp_path / "a.png").write_bytes(image_bytes())
    rng = random.Random(number)
    for _ in range(300):
        read_both_ways(write_lines(tmp_path / "rows.jsonl", [mutated(mutated(ROWS[number], rng), rng)]))


@pytest.mark.parametrize("suffix", [".json", ".csv", ".tsv", ".tar", ".parquet"])
def test_damaged_files(tmp_path, suffix):
    (tmp_path / "a.png").write_bytes(image_bytes())
    columns = {"image": ["a.png"], "messages": pyarrow.array([json.dumps(TYPED)], pyarrow.json_())}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "p", compression="none")
    content = {
        ".parquet": (tmp_path / "p").read_bytes(),
        ".json": json.dumps(ROWS).encode(),
        ".csv": b'image,caption\na.png,"A ""cat"", small"\n',
        ".tsv": b"index\timage\tquestion\tA\tB\tanswer\n1\ta.png\tQ\tx\ty\tA\n1000001\t1\tQ\ty\tx\tB\n",
        ".tar": write_tar(tmp_path / "t", [("a.json", json.dumps(ROWS[0])), ("a.png", image_bytes())]).read_bytes(),
    }[suffix]
    rng = random.Random(suffix)
    for _ in range(300):
        (path := tmp_path / f"rows{suffix}").write_bytes(damaged(content, rng))
        read_both_ways(path)


def test_overrides():
    rng = random.Random(0)
    for _ in range(15):
        word = rng.choice(
            [b"train.context=[64,128]", b"data.mixture=[{name:a,weight:1}]", b"vision=gated", b"lora.rank=4"]
        )
        with suppress(UserError):
            load_config(["run.dir=x", damaged(word, rng).decode(errors="surrogateescape")])


def test_stage_and_recipe_files_with_odd_values(tmp_path):
    rng, path = random.Random(0), tmp_path / "stage" / "mine.yaml"
    path.parent.mkdir()
    stage = {"defaults": ["sft", {"override /model": "tiny"}], "stage": {"after": None}, "optim.lr": 1}
    stage["data"] = {"mixture": [{"name": "a", "weight": 1}]}
    for _ in range(60):
        path.write_text(yaml.safe_dump(mutated(stage, rng)))
        with suppress(UserError):
            load_config(["run.dir=x", "stage=mine"], tmp_path)
        path.write_text(yaml.safe_dump(mutated({"files": ["*"], "fields": {"image": "a"}, "prompt": "P"}, rng)))
        with suppress(UserError):
            load_recipe(str(path))


def test_replies():
    rng, pieces = random.Random(0), [*"AB(),.:-+[]{}\\\n 09", "answer is ", "<box>", "1e999", "9" * 400, "not ", "٣"]
    keys = Choice({"A": "(", "B": ""}, "A"), Exact(("1",)), Region((0, 0, 1, 1)), YesNo("no")
    for _ in range(2000):
        reply = "".join(rng.choices(pieces, k=rng.randrange(14)))
        assert all(verdict.parsed is not None or not verdict.correct for verdict in (key.judge(reply) for key in keys))

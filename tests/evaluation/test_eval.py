import base64
import csv
import json
from types import SimpleNamespace

import pytest

from neo_train.evaluation.answers import Choice, Exact, Region, YesNo
from neo_train.evaluation.run import share
from neo_train.evaluation.tasks import read_tasks
from neo_train.infer import Chat, Sampling
from tests.helpers import (
    CHECKPOINT,
    fail,
    finish,
    image_bytes,
    metrics,
    on_ranks,
    read_lines,
    settings,
    start_ranks,
    succeed,
    train,
    video_bytes,
    write_lines,
)  # fmt: skip

PICTURES = [image_bytes(seed=seed) for seed in range(3)]
ENCODED = [base64.b64encode(picture).decode() for picture in PICTURES]
LETTER = "\nAnswer with the option's letter from the given choices directly."


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)
    return path


def problems_of(path):
    return read_tasks([str(path)])[0].problems


def asked(problem):
    """Its text, with each picture as its number."""
    parts = problem.record.turns[-2].parts
    return "".join(part if isinstance(part, str) else f"[{PICTURES.index(part.files[0].read())}]" for part in parts)


@pytest.fixture
def mmbench(tmp_path):
    rows = [
        {
            "index": number + turn * 10**6, "question": "Which?", "hint": 'A "hint"\nof two lines' * number,
            "A": ("None", "NA")[turn], "B": ("NA", "None")[turn], "C": "", "answer": "AB"[turn],
            "category": f"kind {number % 2}", "image": number if turn else ENCODED[number], "split": "dev",
        }
        for turn in (1, 0) for number in range(3)
    ]  # fmt: skip
    return write_table(tmp_path / "MMBench_DEV.tsv", rows)


def test_mmbench_rows_find_their_images_and_passes(mmbench):
    problems = problems_of(mmbench)
    assert [problem.group for problem in problems] == [0, 1, 2, 0, 1, 2]
    assert asked(problems[1]) == '[1]\nA "hint"\nof two lines\nWhich?\nA. NA\nB. None' + LETTER
    assert problems[3].key == Choice({"A": "None", "B": "NA"}, "A")
    assert len(read_tasks([str(mmbench)])[0].at_most(1).problems) == 2


def test_tables_that_pandas_joined_and_wrote(tmp_path):
    rows = [
        {"index": f"{index}.0", "question": f"Q{n}", "option_a": "x", "option_b": "y", "answer": "B", "image": image}
        for n in range(2)
        for index, image in ((1, ENCODED[n]), (1_000_001, "1.0"))
    ]
    rows += [{"question": "Q", "answer": "['cat' 'kitten']"}, {"question": "Q", "answer": "[0, 1]"}]
    problems = problems_of(write_table(tmp_path / "joined.tsv", rows))
    assert [(asked(problem)[:3], problem.group) for problem in problems[:4]] == [("[0]", 0)] * 2 + [("[1]", 2)] * 2
    assert [problem.key for problem in problems[4:]] == [Exact(("cat", "kitten")), Exact(("[0, 1]",))]


def test_tables_as_the_hub_stores_them(tmp_path):
    for number, picture in enumerate(PICTURES):
        (tmp_path / f"{number}.png").write_bytes(picture)
    rows = [
        {"image": "0.png", "hint": "nan", "A": "x", "B": "y", "C": "nan"},
        {"image": "gone.png", "decoded_image": ENCODED[0], "choices": ["x", "y", None]},
        {"image_0": "0.png", "image_1": {"bytes": None, "path": None}, "options": {"a": "x", "b": "y", "c": None}},
        {"file_name": "0.png", "A": "x", "B": "y"},
        {"image2": "2.png", "image1": "1.png", "A": "x", "B": "y"},
    ]
    path = write_lines(tmp_path / "a.jsonl", [row | {"question": "Q", "answer": "(B)"} for row in rows])
    assert [asked(problem).partition("\nQ") for problem in problems_of(path)] == [
        (shown, "\nQ", "\nA. x\nB. y" + LETTER) for shown in (*["[0]"] * 4, "[1]\n[2]")
    ]
    assert {problem.key.truth for problem in problems_of(path)} == {"B"}


def test_an_answer_is_an_options_text_before_it_is_a_letter_in_brackets(tmp_path):
    row = {"question": "Q", "choices": ["(B)", "(A)"], "answer": "(A)"}
    assert problems_of(write_lines(tmp_path / "a.jsonl", [row]))[0].key.truth == "B"


def test_a_limit_keeps_both_of_alternating_answers(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURES[0])
    rows = [{"question_id": n, "image": "a.png", "text": "A dog?", "label": ("yes", "no")[n % 2]} for n in range(300)]
    (task,) = read_tasks([str(write_table(tmp_path / "pope.tsv", rows))])
    assert 15 < sum(problem.key == YesNo("yes") for problem in task.at_most(50).problems) < 35


def test_mmmu_rows_place_their_images_and_may_be_open(tmp_path):
    common = {"index": 1, "image": str(ENCODED), "image_path": "['a.jpg']", "split": "validation"}
    rows = [
        {**common, "question": "Is <image 2> like", "A": "<image 1>", "B": "<image 2>", "answer": "B"},
        {**common, "question": "How many?", "answer": "['2', 'two']", "split": "dev"},
    ]
    choice, free = problems_of(write_table(tmp_path / "mmmu.tsv", rows))
    assert asked(choice) == "[2]\nIs [1] like\nA. [0]\nB. [1]" + LETTER
    assert free.key == Exact(("2", "two")) and asked(free).endswith("using a single word or phrase.")
    succeed("eval", CHECKPOINT, tmp_path / "mmmu.tsv", "--out", tmp_path, "--max-new-tokens=2")
    assert list(json.loads((tmp_path / "mmmu/scores.json").read_text())) == [
        "dev/overall",
        "overall",
        "validation/overall",
    ]


def test_pope_video_and_box_files(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURES[0])
    (tmp_path / "v.mp4").write_bytes(video_bytes())
    lines = [{"question_id": 7, "image": "a.png", "text": "A dog?", "label": "no"}]
    table = [{"index": 7, "image": ENCODED[0], "question": "A dog?", "answer": "No", "category": "popular,random"}]
    for path in (write_lines(tmp_path / "pope.json", lines), write_table(tmp_path / "pope.tsv", table)):
        (problem,) = problems_of(path)
        assert (problem.id, problem.key, asked(problem)) == ("7", YesNo("no"), "[0]\nA dog?")
    assert problem.categories == ("popular", "random")

    rows = [
        {"video": "v", "video_path": "./v.mp4", "question": "Q", "candidates": "['A. x', 'B. y']", "answer": "B"},
        {"video": "v.mp4", "question": "Q", "candidates": "['x', 'y']", "answer": "y"},
    ]
    for problem in problems_of(write_table(tmp_path / "video.tsv", rows)):
        assert problem.key == Choice({"A": "x", "B": "y"}, "B") and problem.record.media[0].kind.name == "video"

    box = "<ref>it</ref><box>[[100, 250, 500, 1000]]</box>"
    rows = [
        {"image": "a.png", "question": "Where?", "bbox": [20, 25, 100, 100], "width": 200, "height": 100},
        {"image": "a.png", "question": "Where?", "answer": box},
        {"image": "a.png", "conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": box}]},
    ]
    assert {each.key for each in problems_of(write_lines(tmp_path / "box.jsonl", rows))} == {
        Region((100, 250, 500, 1000))
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Q", "A": "x", "B": "y", "answer": "C"}, "row 2: its answer 'C' is not"),
        ({"question": "Q", "answer": ""}, "it has no answer"),
        ({"question": "", "answer": "x"}, "its question is missing or empty"),
        ({"question": "Q", "answer": "x", "image": "no.png"}, "no.png does not exist"),
        ({"question": "Q", "answer": "x", "image": ENCODED[0][:101]}, "not whole base64"),
        ({"question": "<image 2>", "answer": "x", "image": ENCODED[0]}, "names <image 2> and has 1"),
        ({"question": "Q", "answer": "x", "photo": "a.png"}, "its field photo looks like a picture"),
        ({"question": "Q", "answer": "x", "image_name": "a"}, "its field image_name looks like a picture"),
        ({"question": "Q", "answer": "x", "videoID": "a"}, "names a video only by its id"),
        ({"query": "Q", "answer": "x"}, "no header that names a question column"),
    ],
)
def test_a_malformed_task_gets_one_line(tmp_path, row, cause):
    error = fail("eval", CHECKPOINT, write_table(tmp_path / "task.tsv", [row]), "--out", tmp_path)
    assert cause in error and error.count("\n") == 1


def test_eval_gives_the_apis_answers_resumes_and_spreads_over_ranks(mmbench, mixed_shards, tmp_path):
    command = ["eval", CHECKPOINT, mmbench, mixed_shards, "--max-new-tokens=5", "--out"]
    result, folder = succeed(*command, tmp_path / "one"), tmp_path / "one" / "MMBench_DEV"
    predictions, chat, prompt = (
        read_lines(folder / "predictions.jsonl"),
        Chat.load(CHECKPOINT),
        "Which?\nA. NA\nB. None",
    )
    assert predictions[0]["reply"] == chat.ask(prompt + LETTER, PICTURES[:1], sampling=Sampling(5)).text.strip()
    assert "kind 1" in result.out and "low_95" in result.out and "replies could not be parsed" in result.err

    ranks = finish(start_ranks(2, *command, tmp_path / "two"))
    assert [rank.code for rank in ranks] == [0, 0]
    for name in (f"{task}/predictions.jsonl" for task in ("MMBench_DEV", mixed_shards.name)):
        assert read_lines(tmp_path / "two" / name) == read_lines(tmp_path / "one" / name)

    (folder / "replies/rank-0.jsonl").write_text('{"number": 1, "reply": "kept", "error": null}\n{"number": 2, "re')
    succeed(*command, tmp_path / "one")
    replies = [each["reply"] for each in read_lines(folder / "predictions.jsonl")]
    assert replies == ["kept" if number == 1 else each["reply"] for number, each in enumerate(predictions)]
    assert "another max_new_tokens" in fail(*command, tmp_path / "one", "--max-new-tokens=6")

    succeed(*command, tmp_path / "one", "--blind")
    blind = read_lines(tmp_path / "one/MMBench_DEV-blind/predictions.jsonl")
    assert blind[0]["reply"] == chat.ask(prompt + LETTER, sampling=Sampling(5)).text.strip()


def test_a_question_that_cannot_be_asked_is_named_and_wrong(tmp_path):
    cut = base64.b64encode(PICTURES[0][:200]).decode()
    rows = [{"index": n, "question": "Q", "answer": "x", "image": image} for n, image in enumerate([cut, ENCODED[0]])]
    result = succeed("eval", CHECKPOINT, write_table(tmp_path / "t.tsv", rows), "--out", tmp_path)
    row = json.loads((tmp_path / "t/scores.json").read_text())["overall"]
    assert (row["questions"], row["failed"]) == (2, 1) and "1 questions could not be asked" in result.err


def test_training_scores_tasks_as_eval_does_and_is_not_disturbed(mixed_shards, tmp_path):
    train(tmp_path / "plain", mixed_shards)
    chat = Chat.load(tmp_path / "plain/sft/final")
    truths = [chat.ask(f"Q{n}", sampling=Sampling(3)).text + "x" * (n % 2) for n in range(5)]
    turns = [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": t}] for n, t in enumerate(truths)]
    task = write_lines(tmp_path / "own.jsonl", [{"messages": each} for each in turns])
    extra = [f"validation.tasks=[{task}]", "validation.every_steps=1", "validation.max_new_tokens=3"]
    runs = {tmp_path / str(zero): f"engine.zero_stage={zero}" for zero in (1, 3)}
    on_ranks(2, [settings(folder, mixed_shards, zero, *extra) for folder, zero in runs.items()], tmp_path)
    for folder in runs:
        assert metrics(folder) == pytest.approx(metrics(tmp_path / "plain"), rel=1e-5)
        assert metrics(folder, "eval/own/accuracy")[-1] == 0.6


def test_a_stage_without_video_is_still_asked_about_it(mixed_shards, tmp_path):
    (tmp_path / "v.mp4").write_bytes(video_bytes(frames=2))
    task = write_lines(tmp_path / "t.jsonl", [{"video": "v.mp4", "question": "Q", "answer": "x"}])
    train(tmp_path, mixed_shards, "stage=pretrain", "train.steps=1", f"validation.tasks=[{task}]")
    assert metrics(tmp_path, "eval/t/failed", "pretrain") == [0]


def test_each_question_goes_to_one_rank_and_those_about_one_picture_stay_together(mmbench):
    def shares(ranks):
        return [share(problems_of(mmbench), range(6), SimpleNamespace(rank=n, size=ranks)) for n in range(ranks)]

    assert shares(2) == [[0, 3, 2, 5], [1, 4]]
    assert shares(7) == [[0], [3], [1], [4], [2], [5], []]

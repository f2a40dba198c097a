"""Every input format, clean and as people save it."""

import base64
import csv
import json
import random
import re
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from neo_train.data import rows, tables
from neo_train.data.readers import Reader
from neo_train.data.record import Kind, Media
from neo_train.errors import BadSample, UserError
from tests.helpers import CHECKPOINT, image_bytes, run, succeed, video_bytes, write_lines, write_tar

A, B, C = image_bytes(seed=1), image_bytes(64, 96, seed=2, format="JPEG"), image_bytes(seed=3)
CHATS = [
    (["a.png"], "<image>\nWhat is it?", "A café."),
    (["a.png", "b.jpg"], "<image> or <image>?", 'The "first".'),
    ([], "Hi", "Hello"),
]
CAPTIONS = [("a.png", 'A "café", open; today'), ("b.jpg", "Two\nlines")]


@pytest.fixture
def folder(tmp_path):
    for name, content in (("a.png", A), ("b.jpg", B)):
        (tmp_path / name).write_bytes(content)
    return tmp_path


def llava(question, answer="A", **fields):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **fields}


def messages(question, answer="A"):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def parquet(path, table):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    return path


def scores(data):
    lines = map(json.loads, succeed("score", CHECKPOINT, data).out.splitlines())
    return [(line["tokens"], line["supervised_tokens"], round(line["nll"], 3)) for line in lines]


def read(path, **options):
    """Each record as (role, parts) pairs with media as their bytes, or its cause of rejection."""

    def part_of(part):
        return [file.read() for file in part.files] if isinstance(part, Media) else part

    return [
        str(record)
        if isinstance(record, BadSample)
        else [(turn.role, *map(part_of, turn.parts)) for turn in record.turns]
        for _, _, record in Reader(**options).read(str(path))
    ]


def chat_files(folder):
    def embedded(names):
        return [{"bytes": (folder / name).read_bytes(), "path": None} for name in names]

    def typed(names, question, part):
        first, *rest = ({"type": "text", "text": text} for text in question.split("<image>"))
        return [first, *(piece for name, text in zip(names, rest, strict=True) for piece in (part(name), text))]

    def data_url(name):
        return {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode((folder / name).read_bytes()).decode()},
        }

    plain = [llava(q, a, image=names) for names, q, a in CHATS]
    yield write_lines(folder / "llava.jsonl", plain)
    for name, text in {
        "pretty.json": json.dumps([row | {"hash": 2**64, "score": 0.5} for row in plain], indent=2),
        "lines.json": "\n".join(map(json.dumps, plain)),
        "array.jsonl": json.dumps(plain, ensure_ascii=False),
        "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in plain),
        "WINDOWS.JSONL": "\ufeff"
        + "\r\n\r\n".join(map(json.dumps, plain)).replace('"human"', '"User"').replace('"gpt"', '"ASSISTANT"'),
        "bom.json": "\ufeff\n"
        + json.dumps(plain).replace('"image": []', '"image": null').replace('"b.jpg"', r'".\\b.jpg"'),
        "meta.json": json.dumps({"set": {"root": "", "annotation": "llava.jsonl", "repeat_time": 1, "length": 3}}),
    }.items():
        (folder / name).write_bytes(text.encode())
        yield folder / name
    yield write_lines(folder / "sharegpt.jsonl", [messages(q, a) | {"images": names} for names, q, a in CHATS])
    yield write_lines(folder / "openai.jsonl", [messages(typed(names, q, data_url), a) for names, q, a in CHATS])
    yield write_lines(
        folder / "qwen.jsonl",
        [messages(typed(n, q, lambda x: {"type": "image", "image": f"file://{folder / x}"}), a) for n, q, a in CHATS],
    )
    yield write_lines(
        folder / "twice.jsonl",
        [messages(typed(n, q, lambda x: {"type": "image", "image": x}), a) | {"images": n} for n, q, a in CHATS],
    )
    yield write_lines(
        folder / "trl.jsonl",
        [messages(typed(n, q, lambda _: {"type": "image", "text": None}), a) | {"images": n} for n, q, a in CHATS],
    )
    yield parquet(folder / "onevision.parquet", [llava(q, a, image=embedded(names) or None) for names, q, a in CHATS])
    yield parquet(
        folder / "cauldron.parquet",
        [{"images": embedded(n), "texts": [{"user": q, "assistant": a, "source": "x"}]} for n, q, a in CHATS],
    )
    as_json = pyarrow.array([[json.dumps(turn) for turn in row["conversations"]] for row in plain])
    columns = {
        "Messages": as_json.cast(pyarrow.list_(pyarrow.json_())),
        "images": [json.dumps(n) for n, *_ in CHATS[:2]] + [None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "datasets.parquet")
    yield folder / "datasets.parquet"
    yield write_lines(folder / "completions.jsonl", [{"images": n, "prompt": q, "completion": a} for n, q, a in CHATS])
    members = [
        member
        for i, (names, q, a) in enumerate(CHATS)
        for member in [
            (f"{i}.json", json.dumps(llava(q, a))),
            *((f"{i}.{n}", (folder / n).read_bytes()) for n in names),
        ]
    ]
    yield write_tar(folder / "chats.tar", members)
    yield write_tar(folder / "chats.tar.gz", members, "w:gz")


def caption_files(folder):
    for name, delimiter, header in (
        ("a.csv", ",", ["image", "caption"]),
        ("b.CSV", ";", ["File Name", " Text"]),
        ("c.tsv", "\t", ["filepath", "title"]),
    ):
        with (folder / name).open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows(
                [["My captions"], [], header, CAPTIONS[0], ["", ""], CAPTIONS[1]]
            )
        yield folder / name
    yield write_lines(folder / "captions.jsonl", [{"image": name, "caption": text} for name, text in CAPTIONS])
    yield write_lines(folder / "metadata.jsonl", [{"file_name": name, "text": text} for name, text in CAPTIONS])
    yield parquet(folder / "paths.parquet", [{"Image Path": name, "caption": text} for name, text in CAPTIONS])
    members = [
        ("v1.0/é a.v1.PNG", A),
        ("v1.0/é a.v1.txt", CAPTIONS[0][1] + "\r\n"),
        ("v1.0/é a.v2.jpg", B),
        ("v1.0/é a.v2.TXT", "\ufeff" + CAPTIONS[1][1].replace("\n", "\r\n")),
    ]
    yield write_tar(
        folder / "dots.tar", [("v1.0/._é a.v1.PNG", "macOS"), (".ipynb_checkpoints/a.txt", "Old"), *members]
    )
    yield write_tar(folder / "apart.tar", members[::2] + members[1::2])
    for name, content in members:
        (path := folder / "pairs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    yield folder / "pairs"


@pytest.mark.parametrize(("files", "count"), [(chat_files, 3), (caption_files, 2)])
def test_every_format_gives_the_same_score_directly_and_through_shards(folder, files, count):
    expected = None
    for path in files(folder):
        succeed("prepare", path, "--out", out := folder / f"out-{path.name}", "--workers", 0)
        expected = expected or scores(path)
        assert scores(path) == scores(out) == expected and len(expected) == count, path.name


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (llava("<image><image>", image="a.png"), "2 placeholders for 1 images"),
        (llava("<image>"), "1 placeholders for 0 images"),
        (llava("<video>", image="a.png"), "placeholders"),
        (llava("Q", " "), "no supervised token"),
        (llava("Q", None), "null"),
        (llava("Q", image="gone.png"), "gone.png does not exist"),
        (llava("Q", image="https://example.org/a.png"), "img2dataset"),
        (llava("Q", image="a.png", images=["b.jpg"]), "both image and images"),
        (llava("Q", "\ud83d"), "not valid Unicode"),
        (llava("Q" * 4_000_001), "the limit is"),
        ({"conversations": [{"from": "human", "value": "Q"}]}, "no supervised token"),
        ({"conversations": [{"from": "observation", "value": "Q"}]}, "'observation'"),
        (messages([{"type": "input_audio"}]), "input_audio"),
        (messages("Q", [{"type": "image", "image": "a.png"}, "A"]), "an answer holds"),
        ({"caption": "A dog", "image": None}, "has no image"),
        ({"caption": "A dog", "images": ["a.png"] * 2}, "needs one image"),
        ({"text": "A dog", "image": None, "caption": None, "images": []}, "its caption has no image"),
        ({"text": "A dog", "caption": None, "url": "https://example.org/dog"}, None),
        ({"text": "A dog", "images": []}, None),
        ({"prompt": "2+2?", "completion": "5", "label": False}, "a bad one"),
        (llava("Q", source="a.png"), "source looks like a picture"),
        ({"text": "A dog", "image_base64": "iVBORw0KGgo"}, "image_base64 looks like a picture"),
        ({"caption": "A dog", "Image ID": 7}, "image_id looks like a picture"),
        (messages([{"type": "image", "index": 1}, {"type": "image", "index": 0}]), "do not count up"),
        ({"text": "A dog", "url": "https://example.org/a.JPG"}, "url looks like a picture"),
        (llava("Q", image_url="https://example.org/a.jpg?w=1"), "image_url looks like a picture"),
        (llava("Q", float("nan")), "null"),
        ({"text": "A dog", "image": float("nan")}, "its caption has no image"),
        (llava("Find <ref-object>", "<bbox>", image="a.png"), "objects.ref"),
        ({"prompt": "Q"}, "only: prompt"),
        ({"images": [None], "texts": ["a", "b"]}, "parallel"),
        ({"neo_train": 2, **messages("Q")}, "newer"),
        ("text", "must be an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_rejected_with_its_cause_and_the_next_is_read(folder, row, cause):
    first, second = read(write_lines(folder / "a.jsonl", [row, llava("Q")]))
    assert cause in first if cause else first == [("document", "A dog")]
    assert second == [("user", "Q"), ("assistant", "A")]


def test_media_past_the_size_limit_are_refused_unread(folder, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECORD_BYTES", 100)
    assert "the limit is 100" in read(write_lines(folder / "a.jsonl", [llava("Q", image="a.png")]))[0]


def test_videos_as_files_lists_and_folders(folder):
    (folder / "clip.MP4").write_bytes(clip := video_bytes())
    (folder / "frames").mkdir()
    for name, content in (("f10.png", C), ("f2.png", A), ("notes.md", b"")):
        (folder / "frames" / name).write_bytes(content)
    table = [
        llava("Q", video="clip.MP4"),
        llava("<video>\nQ", video=["a.png", "frames/f10.png"]),
        llava("<image>\nQ", videos=["frames"]),
        llava("<video><video>", videos=["clip.MP4"] * 2),
    ]
    path = write_lines(folder / "a.jsonl", table)
    assert [record[0] for record in read(path)] == [
        ("user", [clip], "\n", "Q"),
        *[("user", [A, C], "\nQ")] * 2,
        ("user", [clip], [clip]),
    ]
    succeed("prepare", path, "--out", folder / "out", "--workers", 0)
    assert read(folder / "out") == read(path)
    assert [entry.record.media[0].kind for entry in Reader().read(str(folder / "out"))] == [
        Kind.video,
        Kind.frames,
        Kind.frames,
        Kind.video,
    ]


def test_system_fields_numbers_and_unweighted_answers(folder):
    row = llava("Q", 42, system="Be brief.")
    row["conversations"][:0] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wrong", "weight": 0},
    ]
    path = write_lines(folder / "a.jsonl", [row, llava("Q", "42")])
    assert read(path)[0][0] == ("system", "Be brief.")
    succeed("prepare", path, "--out", folder / "out", "--workers", 0)
    assert len({supervised for data in (path, folder / "out") for _, supervised, _ in scores(data)}) == 1


def test_documents(folder, monkeypatch):
    table = [{"images": [None, "a.png", None], "texts": ["See <image>:", None, "A café."]}, {"text": "Plain."}]
    assert read(write_lines(folder / "a.jsonl", table)) == [
        [("document", "See <image>:", "\n", [A], "\n", "A café.")],
        [("document", "Plain.")],
    ]
    monkeypatch.setattr(tables, "DOCUMENT_CHARACTERS", 20)
    (folder / "book.txt").write_text(book := "One line of a book.\nAnother.\n" * 5)
    pieces = [record[0][1] for record in read(folder / "book.txt")]
    assert "".join(pieces) == book and len(pieces) > 3 and all(piece.endswith("\n") for piece in pieces)


def test_boxes_are_written_in_thousandths(folder):
    def row(boxes, **objects):
        return messages("<image>Find <ref-object>.", "<bbox>" * len(boxes)) | {
            "images": ["b.jpg"],
            "objects": {"ref": ["a dog"], "bbox": boxes, **objects},
        }

    table = [
        row([[0, 16, 48, 64], [24, 32]]),
        row([[0, 0.25, 0.5, 1]], bbox_type="norm1"),
        row([[0, 0, 500, 999]]),
        row([[50, 9, 20, 20]]),
        row([[1]]),
    ]
    pixels, shares, outside, reversed_, short = read(write_lines(folder / "a.jsonl", table))
    assert pixels == [
        ("user", [B], "Find <ref>a dog</ref>."),
        ("assistant", "<box>[[0, 250, 500, 999], [250, 500]]</box>"),
    ]
    assert shares[1] == ("assistant", "<box>[[0, 250, 500, 999]]</box>")
    assert "within 96x64" in outside and "x1, y1, x2, y2" in reversed_ and "2 or 4 numbers" in short


def test_internvl_repeat_time(folder):
    write_lines(folder / "a.jsonl", [llava(str(n)) for n in range(4)])
    meta = {
        name: {"root": "", "annotation": "a.jsonl", "repeat_time": times}
        for name, times in (("half", 0.5), ("twice", 2))
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=2))
    assert "".join(record[0][1] for record in read(folder / "meta.json")) == "0101230123"


def test_a_recipe_maps_fields(folder):
    path = parquet(folder / "a.parquet", [{"picture": {"bytes": A}, "latex": "x^2", "caption": "unused"}])
    assert read(path, fields={"image": "picture", "caption": "latex"}) == [[("user", [A]), ("caption", "x^2")]]
    tar = write_tar(folder / "a.tar", [("0.png", A), ("0.json", '{"long": "Longer."}'), ("0.txt", "Short.")])
    assert read(tar, fields={"caption": "long"}) == [[("user", [A]), ("caption", "Longer.")]]
    (folder / "a.csv").write_text("Picture,latex,caption\na.png,x^2,unused\n")
    for table in (path, folder / "a.csv"):
        assert read(table, fields={"image": "picture", "text": "LaTeX"}) == [[("user", [A]), ("caption", "x^2")]]
    assert "only: latex" in read(path, fields={"image": "picture", "caption": "latx"})[0]
    assert "no conversation or caption" in read(tar, fields={"text": "lng"})[0]
    (folder / "mine.yaml").write_text("fields: {captions: latex}")
    assert "captions is none of" in run("prepare", path, "--recipe", folder / "mine.yaml", "--workers", 0).err


def test_quotes_in_a_tsv_are_text_and_extra_cells_are_rejected(folder):
    (folder / "a.tsv").write_text('image\tcaption\na.png\t"Stop" sign\na.png\tone\ttwo\n')
    first, second = read(folder / "a.tsv")
    assert first[1] == ("caption", '"Stop" sign') and "3 cells under 2 columns" in second


def test_a_caption_that_lost_its_picture_is_not_a_document(folder):
    for members in (
        [("0.png", A), ("0.txt", "A"), ("1.txt", "B")],
        [("images/0.png", A), ("captions/0.txt", "A")],
        [("0.json", '{"text": "A", "image": "0.png"}')],
    ):
        assert re.search("no image or video|has no member", read(write_tar(folder / "a.tar", members))[-1])
    (folder / "a.tar").unlink()
    (folder / "captions").mkdir()
    (folder / "captions" / "a.txt").write_text("A")
    with pytest.raises(UserError, match="may be a caption"):
        read(folder)


def test_other_fields_neither_hide_a_picture_nor_invent_one(folder):
    with_picture = [[("user", [A], "\n", "Q"), ("assistant", "A")]]
    tar = write_tar(folder / "a.tar", [("0.png", A), ("0.json", json.dumps(llava("Q", image_path="coco/1.jpg")))])
    assert read(tar) == with_picture
    for row in (llava("Q", image="a.png"), llava("Q", file_name="a.png", image_path="/old/x.jpg")):
        assert read(write_lines(folder / "a.jsonl", [row]), fields={"image": "scan"}) == with_picture
    table = [llava("Q", image=None, image_id=-1), llava("Q", images=[{"bytes": None, "path": None}])]
    assert read(write_lines(folder / "a.jsonl", table)) == [[("user", "Q"), ("assistant", "A")]] * 2


def test_a_tar_that_holds_a_whole_data_set_says_so(folder):
    members = [("data.json", json.dumps([llava("Q", image="a.png")])), ("a.png", A), ("LICENSE.txt", "MIT")]
    causes = read(write_tar(folder / "a.tar", members))
    assert "unpack the tar" in causes[0] and "only: png" in causes[1] and "no image" in causes[2]


@pytest.mark.parametrize("names", [("data/train-0", "data/test-0"), ("split=val/0", "Train2017/0"), ("dev", "test")])
def test_splits_are_never_merged_unasked(tmp_path, names):
    for name in ("latest", *names):
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        write_lines(path, [llava("Q")])
    with pytest.raises(UserError, match="several splits"):
        read(tmp_path)
    assert len(read(tmp_path / "**" / "*.jsonl")) == 3
    path.unlink()
    assert len(read(tmp_path)) == 2


def test_parquet_types_read_as_json_would_hold_them(folder):
    moment = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    turns = pyarrow.StructArray.from_arrays(
        [pyarrow.array(["user"]), pyarrow.array(['["Q"]'], pyarrow.json_()), moment], ["role", "content", "at"]
    )
    columns = {
        "at": moment,
        "turns": pyarrow.ListArray.from_arrays([0, 1], turns),
        "map": pyarrow.array([[("A", "x")]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
        "share": pyarrow.array([0.1], pyarrow.float32()),
        "count": [3.0],
        "label": [1],
    }
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=notes), folder / "a.parquet")
    turn = {"role": "user", "content": ["Q"], "at": None}
    expected = {"at": None, "turns": [turn], "map": {"A": "x"}, "share": 0.1, "count": 3, "label": "yes"}
    assert json.dumps(next(tables.read_table(folder / "a.parquet", None, {})).value) == json.dumps(expected)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[{"text": "a"}, {"text": ', "not valid JSON after row 1"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        ("a.csv", "image,caption\na.png,caf\xe9".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"a.png,A dog", "no header"),
        ("a.csv", b"url,caption\nhttp://x,A dog", "no column of local files"),
        ("a.csv", b'image,caption\na.png,"A dog\nb.jpg,A cat', "line 3"),
        ("a.parquet", b"PAR1", "cannot be read as parquet"),
        *((name, b"version https://git-lfs.github.com/spec/v1", "LFS") for name in ("a.parquet", "a.tar", "a.txt")),
        ("a.json", b'[{"text": "a", "score": NaN}]', "JSON has no NaN"),
        ("a.tar", b"not a tar" * 200, "is compressed and not named so"),
        ("a.tgz", b"not gzip", "cannot be unpacked"),
        ("a.xlsx", b"", "is not a tar"),
    ],
)
def test_an_unreadable_file_is_an_error_that_names_it(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(folder / name)


@pytest.mark.parametrize("seed", range(4))
def test_any_json_row_gives_a_record_or_a_cause(folder, seed):
    rng = random.Random(seed)
    leaves = [
        None,
        0,
        1.5,
        True,
        "",
        "a.png",
        "<image>",
        "<bbox>",
        "user",
        "gpt",
        "image",
        "text",
        "[",
        "data:;base64,!",
        ".",
        "\0",
        [],
        {},
    ]
    base = [
        llava("<image>", image="a.png"),
        messages([{"type": "video", "video": ["a.png"]}]),
        {"texts": [{"user": "Q", "assistant": "A"}], "images": [{"path": "a.png"}]},
    ]
    base += [
        {"texts": ["a", None], "images": [None, "a.png"]},
        llava("Q", "<bbox>", image="a.png", objects={"ref": [], "bbox": [[1, 2]], "image_id": [0]}),
    ]

    def mutated(value):
        if rng.random() < 0.12:
            return rng.choice(leaves)
        if isinstance(value, dict):
            return {key: mutated(item) for key, item in value.items()}
        return [mutated(item) for item in value] if isinstance(value, list) else value

    table = [mutated(rng.choice(base)) for _ in range(1000)]
    tar = write_tar(
        folder / "a.tar",
        [m for n, row in enumerate(table) for m in ((f"{n}.json", json.dumps(row)), (f"{n}.a.png", A))],
    )
    for path in (write_lines(folder / "a.jsonl", [base[0], *table[1:]]), tar):
        results = read(path)
        assert len(results) == 1000 and 100 < sum(isinstance(result, str) for result in results) < 900


def test_a_picture_is_never_dropped_while_its_text_trains(folder):
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["picture", "conversations"], ["a.png", json.dumps(llava("Q")["conversations"])]])
    assert "picture looks like a picture" in read(folder / "a.csv")[0]
    assert "a.heic is not an image" in read(write_tar(folder / "a.tar", [("a.heic", "?"), ("a.txt", "A dog")]))[0]
    (folder / "link.png").symlink_to("a.png")
    (folder / "link.txt").write_text("A dog")
    with tarfile.open(folder / "links.tar", "w") as tar:
        for name in ("link.png", "link.txt"):
            tar.add(folder / name, name)
    assert "link.png is a link" in run("score", CHECKPOINT, folder / "links.tar").err


def test_a_stray_quote_in_a_tsv_swallows_no_rows(folder):
    (folder / "a.tsv").write_text('image\tcaption\na.png\t"Open\na.png\tsecond\na.png\tpipe 12"\n')
    assert [record[1][1] for record in read(folder / "a.tsv")] == ['"Open', "second", 'pipe 12"']


def test_a_folder_is_read_once_and_whole_or_is_refused(folder):
    write_lines(folder / "a.jsonl", [llava("Q")])
    (folder / "meta.json").write_text(json.dumps({"set": {"annotation": "a.jsonl"}}))
    assert len(read(folder)) == 1
    for stray, cause in (("old.tar", "different kinds"), ("a.txt", "different kinds"), ("b.jsonl.gz", "uncompressed")):
        (folder / stray).touch()
        with pytest.raises(UserError, match=cause):
            read(folder)
        (folder / stray).unlink()
    (shards := folder / "img2dataset").mkdir()
    write_tar(shards / "00000.tar", [("0.png", A), ("0.txt", "A")])
    for note in ("00000.parquet", "00000_stats.json"):
        (shards / note).touch()
    assert len(read(shards)) == 1

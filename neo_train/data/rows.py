"""From one row of any supported format to a `Record`, and back to the row that our shards store.

`<image>` and `<video>` are placeholders only in the plain-string content of a user or system turn. Typed text
parts and answers are taken as they stand.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from neo_train.config import DIALOGUE_FIELDS, MEDIA_FIELDS
from neo_train.data.columns import has_text, is_null, load_json, looks_like_media, plain_name, with_medium_named
from neo_train.data.grounding import with_boxes
from neo_train.data.media import Fetch, listed_media, medium
from neo_train.data.pairs import as_messages, split_pair
from neo_train.data.record import MAX_RECORD_BYTES, MAX_TEXT_CHARACTERS, File, Kind, Media, Record, Role, Turn
from neo_train.errors import BadSample

VERSION = 1


ROLES = {
    **{role.value: role for role in Role},
    **dict.fromkeys(("human", "prompter", "question"), Role.user),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "answer"), Role.assistant),
    "developer": Role.system,
}
PLACEHOLDER = {"<image>": Kind.image, "<video>": Kind.video}

_Part = str | Media | Kind  # a bare Kind is a placeholder that has no medium yet
_Turn = tuple[Role, list[_Part], bool]


def parse_row(row: Any, fetch: Fetch, default_id: str, attached: Sequence[Media] = ()) -> Record:
    """`attached` are media that came with the row, as in a tar. They count if the row names none itself."""
    if not isinstance(row, dict):
        raise BadSample(f"a row must be an object, not {type(row).__name__}")
    media_fields = [value for name, value in row.items() if plain_name(name) in MEDIA_FIELDS]
    row = {plain_name(name): value for name, value in row.items() if not is_null(value)}
    row = row if attached else with_medium_named(row)
    if isinstance(row.get("neo_train"), int) and row["neo_train"] > VERSION:
        raise BadSample(f"its format, version {row['neo_train']}, needs a newer neo_train")
    row, rejected = split_pair(row)
    if isinstance(row.get("texts"), list) and not any(isinstance(text, dict) for text in row["texts"]):
        turns = [_interleaved(row, fetch)]
    else:
        turns = _with_media(row, fetch, attached)
    record = Record(str(row.get("id", default_id)), tuple(turns))
    if rejected is not None:
        record = _paired(record, _turn(_object(rejected), fetch))
    if not record.media:
        _check_needs_no_media(row, media_fields)
    for branch in record.branches:
        _check(branch)
    objects = load_json(row["objects"]) if str(row.get("objects"))[:2] == '{"' else row.get("objects")
    return record if "neo_train" in row else with_boxes(record, objects if isinstance(objects, dict) else {})


def to_row(record: Record) -> tuple[dict[str, Any], dict[str, File]]:
    """The JSON member of our shards, and the media members by their extension within the sample."""
    files: dict[str, File] = {}

    def stored(file: File) -> str:
        suffix = PurePath(file.name).suffix.lower()
        name = f"{len(files)}{suffix if re.fullmatch(r'[.][a-z0-9]{1,5}', suffix) else '.bin'}"
        files[name] = file
        return name

    def typed(part: str | Media) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        names = [stored(file) for file in part.files]
        kind = "image" if part.kind == Kind.image else "video"
        return {"type": kind, kind: names if part.kind == Kind.frames else names[0]}

    messages = [
        {"role": turn.role, "content": [typed(part) for part in turn.parts], **({} if turn.trained else {"weight": 0})}
        for turn in record.turns
    ]
    rejected = {} if record.rejected is None else {"rejected_response": record.rejected}
    return {"neo_train": VERSION, "id": record.id, "messages": messages, **rejected}, files


def _with_media(row: dict[str, Any], fetch: Fetch, attached: Sequence[Media]) -> list[Turn]:
    listed = listed_media(row, fetch)
    messages = next((row[name] for name in DIALOGUE_FIELDS if row.get(name)), None)
    if messages is None and row.get("texts"):
        pairs = _list(row["texts"], "texts")
        messages = [
            {"role": role, "content": _object(pair).get(role)} for pair in pairs for role in ("user", "assistant")
        ]
    if messages is None and row.get("prompt") and row.get("completion"):
        if row.get("label") in (False, "False", "false"):
            raise BadSample("its label marks its completion as a bad one")
        messages = [*as_messages(row["prompt"], "user"), *as_messages(row["completion"], "assistant")]
    if messages is not None:
        messages = list(map(_object, _list(messages, "the conversation")))
        _check_order(messages)
        turns = [_turn(message, fetch) for message in messages]
        if row.get("system") and turns and turns[0][0] != Role.system:
            turns.insert(0, (Role.system, [_text(row["system"])], True))
        # A list of media may repeat those that typed parts name.
        typed = {part.files[0][:2] for _, parts, _ in turns for part in parts if isinstance(part, Media)}
        return _bind(
            turns, [media for media in listed if media.files[0][:2] not in typed] if typed else listed or attached
        )
    text = row.get("caption", row.get("text"))
    if text is None:
        raise BadSample(
            f"it has no conversations, messages, completion, caption or text, only: {', '.join(row) or 'nulls'}; "
            "a recipe can map other names"
        )
    if not (listed or attached or "caption" in row):
        return [Turn(Role.document, (_text(text),))]
    return [Turn(Role.user, tuple(listed or attached)), Turn(Role.caption, (_text(text).strip(),))]


def _check_order(messages: list[dict[str, Any]]) -> None:
    """TRL's parts may number their images, and yet its trainer takes the images in their listed order."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    numbers = [part.get("index") for part in parts if isinstance(part, dict) and part.get("type") == "image"]
    if any(isinstance(index, int) and index != place for place, index in enumerate(numbers)):
        raise BadSample("the indexes of its images do not count up from 0; list the images in the order of their use")


def _paired(record: Record, rejected: _Turn) -> Record:
    role, parts, _ = rejected
    texts = [part for part in parts if isinstance(part, str)]
    if not record.turns or not role == record.turns[-1].role == Role.assistant or len(texts) < len(parts):
        raise BadSample("a pair's chosen and rejected must each be an assistant's text")
    *context, chosen = record.turns
    if context and context[-1] == chosen:  # the conversation already ended with it
        record = replace(record, turns=tuple(context))
    if [turn.role for turn in record.turns[-2:]] != [Role.user, Role.assistant]:
        raise BadSample("a pair's conversation must end with the question")
    if re.search("<ref-object>|<bbox>", "".join(texts)):
        raise BadSample("its rejected answer has <ref-object> or <bbox>; write its boxes as text")
    if "".join(texts) == "".join(map(str, record.turns[-1].parts)):
        raise BadSample("its chosen and rejected answers are the same")
    return replace(record, rejected="".join(texts))


def _interleaved(row: dict[str, Any], fetch: Fetch) -> Turn:
    """Parallel lists, where each place holds an image or a text and null in the other list."""
    texts, images = row["texts"], _list(row.get("images") or [None] * len(row["texts"]), "images")
    if len(texts) != len(images):
        raise BadSample(f"its {len(images)} images and {len(texts)} texts are not parallel lists")
    parts: list[str | Media] = []
    for image, text in zip(images, texts, strict=True):
        if image:
            parts += [medium(Kind.image, image, fetch), "\n"]
        if text:
            parts += [_text(text), "\n"]
    return Turn(Role.document, tuple(parts[:-1]))


def _turn(message: dict[str, Any], fetch: Fetch) -> _Turn:
    name = str(message.get("role") or message.get("from")).strip().lower()
    if name not in ROLES or message.get("tool_calls"):
        raise BadSample("it has tool calls" if name in ROLES else f"the role {name!r} is not system, user or assistant")
    role = ROLES[name]
    content = next((message[key] for key in ("content", "value", "text") if message.get(key) is not None), None)
    if isinstance(content, list):
        parts = [_typed_part(part, fetch) for part in content]
    elif role in (Role.user, Role.system):
        parts = list(_split_at_placeholders(_text(content)))
    else:
        parts = [_text(content)]
    return role, parts, message.get("weight") != 0 and message.get("loss") is not False


def _split_at_placeholders(text: str) -> Iterator[_Part]:
    pattern = "(<image>)" if "</video>" in text else "(<image>|<video>)"  # the first is HTML
    return (PLACEHOLDER[piece] if i % 2 else piece for i, piece in enumerate(re.split(pattern, text)))


def _typed_part(part: Any, fetch: Fetch) -> _Part:
    if isinstance(part, str):
        return part
    part = _object(part)
    declared = part.get("type") or next((key for key in ("text", "image", "video") if part.get(key) is not None), None)
    name = str(declared).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if name == "text":
        return _text(part.get("text"))
    if name not in ("image", "video"):
        raise BadSample(f"a content part of type {declared!r} is not text, image or video")
    entry = next((part[key] for key in (name, f"{name}_url", "url", "path") if part.get(key)), None)
    return medium(Kind[name], entry, fetch) if entry else Kind[name]


def _bind(turns: list[_Turn], listed: Sequence[Media]) -> list[Turn]:
    """Give each placeholder the next listed medium. Media left over go at the start of the first user turn."""
    images = [media for media in listed if media.kind == Kind.image]
    videos = [media for media in listed if media.kind != Kind.image]
    slots = [part for _, parts, _ in turns for part in parts if isinstance(part, Kind)]
    for_videos = max(slots.count(Kind.image) - len(images), 0) + slots.count(Kind.video)  # <image> may mean a video
    if for_videos > len(videos):
        raise BadSample(f"it has {len(slots)} placeholders for {len(images)} images and {len(videos)} videos")
    missing = [Kind.image] * (len(images) - slots.count(Kind.image)) + [Kind.video] * (len(videos) - for_videos)
    if missing:
        first_question = next((parts for role, parts, _ in turns if role == Role.user), None)
        if first_question is None:
            raise BadSample("it has media but no user turn")
        first_question[:0] = [part for kind in missing for part in (kind, "\n")]

    def bound(part: _Part) -> str | Media:
        return (images if part == Kind.image and images else videos).pop(0) if isinstance(part, Kind) else part

    return [Turn(role, tuple(bound(part) for part in parts if part != ""), trained) for role, parts, trained in turns]


def _check_needs_no_media(row: dict[str, Any], media_fields: list[Any]) -> None:
    """`media_fields` are the row's own, which are all empty. A row that has one says that it has no picture."""
    if unread := [name for name, value in row.items() if looks_like_media(name, value, by_name=not media_fields)]:
        raise BadSample(
            f"its field {unread[0]} looks like a picture; rename it to image or video, or map it in a recipe"
        )
    if any(value != [] for value in media_fields) and not has_text(row):
        raise BadSample("its caption has no image or video")


def _check(record: Record) -> None:
    roles = [turn.role for turn in record.turns]
    answers = [turn for turn in record.turns if turn.trained and turn.role not in (Role.system, Role.user)]
    if not any(isinstance(part, str) and part.strip() for turn in answers for part in turn.parts):
        raise BadSample("it has no supervised token: its answers, caption or text are missing or empty")
    if Role.caption in roles and (
        roles != [Role.user, Role.caption] or len(record.turns[0].parts) != 1 or len(record.media) != 1
    ):
        raise BadSample(f"a caption needs one image or video, and it has {len(record.media)}")
    if Role.document in roles and (len(roles) > 1 or any(media.kind != Kind.image for media in record.media)):
        raise BadSample("a document must be one turn of text and images")
    if replace(record, turns=tuple(turn for turn in record.turns if turn.role == Role.assistant)).media:
        raise BadSample("an answer holds an image or video")
    text = "".join(part for turn in record.turns for part in turn.parts if isinstance(part, str))
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BadSample(f"its text has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", text + record.id):
        raise BadSample("its text is not valid Unicode; save the file as UTF-8")
    if (size := sum(file.size for media in record.media for file in media.files)) > MAX_RECORD_BYTES:
        raise BadSample(f"its media take {size:,} bytes; the limit is {MAX_RECORD_BYTES:,}")


def _text(value: Any) -> str:
    if is_null(value):
        raise BadSample("a text is null")
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):  # an answer may be a number
        raise BadSample(f"a text is a {type(value).__name__}, not a string")
    return str(value)


def _list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # tables hold lists as JSON text
        value = load_json(value)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        # `datasets` may store a list of objects as an object of lists.
        value = [dict(zip(value, items, strict=True)) for items in zip_longest(*value.values())]
    if not isinstance(value, list):
        raise BadSample(f"{what} must be a list, not {type(value).__name__}")
    return value


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadSample(f"a turn or part must be an object, not {type(value).__name__}")
    return {str(name).lower(): item for name, item in value.items()}

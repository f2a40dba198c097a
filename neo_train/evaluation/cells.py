"""The cells of a table of questions: its texts, lists and options, and the key that judges a reply."""

import ast
import re
import string
from contextlib import suppress
from decimal import Decimal
from itertools import dropwhile
from typing import Any

from neo_train.config import DIALOGUE_FIELDS
from neo_train.data.columns import is_null, load_json, plain_name
from neo_train.data.grounding import SCALE
from neo_train.data.tables import Row
from neo_train.errors import BadSample
from neo_train.evaluation.answers import Box, Choice, Exact, Key, Region, first_box


def question_cells(row: Row) -> dict[str, Any] | None:
    """The cells that are not empty, if the row is a question with its answer beside it."""
    value = None
    with suppress(BadSample):  # reading it as a record will say what is wrong
        value = load_json(row.value) if isinstance(row.value, bytes) else row.value
    if not isinstance(value, dict):
        return None
    cells = {plain_name(name): cell for name, cell in value.items()}
    if "label" in cells and "question" not in cells:  # POPE's `text`, which a table reads as a caption
        cells["question"] = cells.get("text", cells.get("caption", ""))
    if not cells.keys() & {"question", "answer"} or cells.keys() & set(DIALOGUE_FIELDS):
        return None
    # MMBench's parquet files spell an empty hint or option as pandas prints it.
    empty = [name for name, cell in cells.items() if is_null(cell) or (cell == "nan" and name != "answer")]
    return {"question": "", **{name: cell for name, cell in cells.items() if name not in empty and str(cell).strip()}}


def options_of(cells: dict[str, Any]) -> dict[str, str]:
    if listed := cells.get("options") or cells.get("candidates") or cells.get("choices"):
        if isinstance(listed, dict) and all(re.fullmatch("[A-Za-z]", letter) for letter in map(str, listed)):
            return {letter.upper(): text_of(text) for letter, text in listed.items() if not is_null(text)}
        padded = as_list(listed)
        texts = [text_of(text) for text in dropwhile(is_null, reversed(padded))][::-1]
        if len(texts) > len(string.ascii_uppercase):
            raise BadSample(f"it has {len(texts)} options; the limit is 26")
        lettered = dict(zip(string.ascii_uppercase, texts, strict=False))
        if all(text.startswith(f"{letter}. ") for letter, text in lettered.items()):
            return {letter: text[3:] for letter, text in lettered.items()}
        return lettered
    named = {re.sub(r"^(option|choice)_?", "", name).upper(): cell for name, cell in cells.items()}
    columns = {letter: text_of(named[letter]) for letter in string.ascii_uppercase[:12] if letter in named}
    return columns if len(columns) > 1 else {}


def key_of(cells: dict[str, Any], options: dict[str, str], answer: Any) -> Key:
    if not text_of(cells["question"]):
        raise BadSample("its question is missing or empty")
    if not options and ("bbox" in cells or "bbox_x1" in cells):
        return Region(_box_in_pixels(cells))
    if answer is None or answer == []:
        raise BadSample("it has no answer")
    if options:
        if isinstance(answer, int) and not isinstance(answer, bool):
            raise BadSample(f"its answer {answer} may count from 0 or 1, or be an option's text; give the letter")
        truth = text_of(answer)
        letters = [truth.upper()] if truth.upper() in options else [k for k, text in options.items() if text == truth]
        letters = letters or [letter for letter in options if truth == f"({letter})"]
        if len(letters) != 1:
            raise BadSample(f"its answer {truth[:50]!r} is not the letter or text of one of {', '.join(options)}")
        return Choice(options, letters[0])
    if isinstance(answer, str) and "<box>" in answer:
        if not (box := first_box(answer)):
            raise BadSample("its answer's box is not four numbers")
        return Region(box)
    answers = as_list(answer)
    if len(answers) == 4 and not any(isinstance(each, str) for each in answers):
        raise BadSample("its answer may be a box; write it as <box>[[x1, y1, x2, y2]]</box>, or in a bbox column")
    is_written_list = isinstance(answer, str) and not all(isinstance(each, str) for each in answers)  # such as [0, 1]
    return Exact((answer,) if is_written_list else tuple(map(text_of, answers)))


def _box_in_pixels(cells: dict[str, Any]) -> Box:
    try:
        corners = as_list(cells.get("bbox") or [cells[f"bbox_{name}"] for name in ("x1", "y1", "x2", "y2")])
        sides = [float(cells["width"]), float(cells["height"])] * 2
        box = tuple(SCALE * float(corner) / side for corner, side in zip(corners, sides, strict=True))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        box = ()
    if not (box and box[0] < box[2] and box[1] < box[3]):
        raise BadSample("its bbox must be x1, y1, x2, y2 in pixels, beside the image's width and height")
    return box


def as_list(cell: Any) -> list[Any]:
    """Tables hold lists as Python writes them, or with no commas as NumPy does."""
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(re.sub(r"(?<=[^\s,\[]['\"])\s+(?=['\"])", ", ", cell.strip()))
    return cell if isinstance(cell, list) else [cell]


def index_of(cell: Any) -> str:
    """pandas may write 7 as 7.0."""
    return re.sub(r"^(\d+)\.0+$", r"\1", text_of(cell))


def text_of(cell: Any) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if not isinstance(cell, str | int | float | Decimal):
        raise BadSample(f"it has a {type(cell).__name__} where a text belongs")
    return str(cell).strip()

"""Preference pairs, as RLAIF-V, RLHF-V, LLaMA-Factory (ShareGPT), TRL and ms-swift store them."""

import json
import re
from contextlib import suppress
from typing import Any

from neo_train.config import DIALOGUE_FIELDS
from neo_train.errors import BadSample


def split_pair(row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The row as a conversation that ends with the chosen answer, and the rejected message if it has one."""
    if isinstance(text := row.get("text"), str) and text.lstrip().startswith("{") and row.keys() & {"image", "images"}:
        with suppress(ValueError, RecursionError):
            text = json.loads(text)
    if isinstance(text, dict) and "chosen" in text:
        row = row | text
    if "chosen" not in row:
        rejected = row.get("rejected_response")
        return row, None if rejected is None else as_messages(rejected, "assistant")[-1]

    *context, chosen = as_messages(row["chosen"], "assistant")
    *other_context, rejected = as_messages(row.get("rejected"), "assistant")
    if context != other_context:
        raise BadSample("its chosen and rejected conversations differ before their last answer")
    names = (*DIALOGUE_FIELDS, "prompt", "question")
    context = context or as_messages(next((row[name] for name in names if row.get(name)), None), "user")
    others = {name: value for name, value in row.items() if name not in names}
    return others | {"messages": [*context, chosen]}, rejected


def as_messages(value: Any, role: str) -> list[Any]:
    """From a text, a message or a list of them. Tables hold the last two as JSON."""
    if isinstance(value, str) and re.match(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:', value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value is None or value == []:
        raise BadSample("a pair needs a question, a chosen answer and a rejected one")
    if isinstance(value, list):
        return value
    return [value if isinstance(value, dict) else {"role": role, "content": value}]

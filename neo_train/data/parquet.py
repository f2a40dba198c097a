"""The rows of a parquet file as JSON would hold them, whichever library wrote it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from pyarrow import types

from neo_train.errors import UserError

Decode = Callable[[Any], Any] | None  # None where a value is right as it is


def rows_of(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            schema, labels = file.schema_arrow, _class_names(file.schema_arrow)
            timeless = pyarrow.schema(field.with_type(_without_times(field.type)) for field in schema)
            decoders = {field.name: _column_decoder(field.type, labels.get(field.name)) for field in schema}
            for batch in file.iter_batches(32):
                for row in (batch if timeless == schema else batch.cast(timeless)).to_pylist():
                    yield {name: _decoded(decoders[name], value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} cannot be read as parquet: {error}") from None


def _class_names(schema: pyarrow.Schema) -> dict[str, list[str]]:
    """Hugging Face stores a label as a number, and its names in the file's notes."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return {}


def _without_times(kind: pyarrow.DataType) -> pyarrow.DataType:
    """Python has no type for nanoseconds or the year 300,000, so times are read as numbers and then dropped."""
    if types.is_struct(kind):
        return pyarrow.struct([field.with_type(_without_times(field.type)) for field in kind])
    if _is_list(kind) and (inner := _without_times(kind.value_type)) != kind.value_type:
        return pyarrow.large_list(inner)
    return pyarrow.int64() if _is_time(kind) else kind


def _column_decoder(kind: pyarrow.DataType, class_names: list[str] | None) -> Decode:
    if class_names and types.is_integer(kind) and class_names != list(map(str, range(len(class_names)))):
        return dict(enumerate(class_names)).get
    if types.is_floating(kind):  # pandas makes floats of whole numbers beside a null
        shortest = np.float32 if types.is_float32(kind) else float
        return lambda value: int(value) if value.is_integer() else float(str(shortest(value)))
    return _decoder(kind)


def _decoder(kind: pyarrow.DataType) -> Decode:
    if isinstance(kind, pyarrow.JsonType):  # `datasets` and DuckDB use it wherever rows differ in shape
        return json.loads
    if isinstance(kind, pyarrow.UuidType) or types.is_date(kind):
        return str
    if _is_time(kind):
        return lambda value: None
    if types.is_map(kind):
        decode = _decoder(kind.item_type)
        return lambda pairs: {key: _decoded(decode, item) for key, item in pairs}
    if _is_list(kind) and (decode := _decoder(kind.value_type)):
        return lambda items: [_decoded(decode, item) for item in items]
    if types.is_struct(kind) and any((parts := {field.name: _decoder(field.type) for field in kind}).values()):
        return lambda struct: {name: _decoded(parts[name], part) for name, part in struct.items()}
    return None


def _decoded(decode: Decode, value: Any) -> Any:
    return value if decode is None or value is None else decode(value)


def _is_list(kind: pyarrow.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _is_time(kind: pyarrow.DataType) -> bool:
    return types.is_timestamp(kind) or types.is_duration(kind) or types.is_time64(kind)

"""Cuts DataFrames and their relatives into Arrow's batches."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from ._errors import UsageError

# Ctrl-C is heard between two batches.
_BATCH_ROWS = 1 << 16


def batches(frames: object) -> Iterator[pa.RecordBatch]:
    """Each batch has the columns and the types of the first."""
    schema = None
    for batch in _unsliced(frames):
        if batch.num_rows == 0:
            continue
        schema = batch.schema if schema is None else schema
        fitted = _fitted(batch, schema)
        yield from (fitted.slice(start, _BATCH_ROWS) for start in range(0, fitted.num_rows, _BATCH_ROWS))


def _fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema.equals(schema):
        return batch
    if sorted(batch.schema.names) != sorted(schema.names):
        raise UsageError(f"a frame has the columns {batch.schema.names}, and the first had {schema.names}")
    try:
        arrays = [_cast(batch[field.name], field.type, field.name) for field in schema]
    except (pa.ArrowException, TypeError) as cause:
        hint = "Give all frames the same types, as read_csv does with dtype=."
        raise UsageError("a frame does not fit the types of the first", (str(cause),), hint) from cause
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _family(kind: pa.DataType) -> object:
    """Within one, Arrow casts without a loss or refuses, unless it makes a float shorter."""
    if pa.types.is_dictionary(kind):
        return _family(kind.value_type)
    if pa.types.is_timestamp(kind):
        return "local time" if kind.tz is None else "time"
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    return "number" if pa.types.is_integer(kind) or pa.types.is_floating(kind) else kind.id


def _cast(array: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    is_rounded = (
        pa.types.is_floating(kind) and pa.types.is_floating(array.type) and kind.bit_width < array.type.bit_width
    )
    if is_rounded or _family(kind) != _family(array.type):
        raise TypeError(f'Column "{name}" is {array.type}, and was {kind}.')
    return array.cast(kind)


def _is(frame: object, module: str, *names: str) -> bool:
    """Imports nothing: a library that is not loaded has made no frame."""
    return module in sys.modules and isinstance(frame, tuple(getattr(sys.modules[module], name) for name in names))


def _unsliced(frame: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(frame, pa.RecordBatch):
        yield frame
    elif isinstance(frame, pa.RecordBatchReader):
        yield from frame
    elif _is(frame, "pandas", "DataFrame", "Series"):
        yield from _of_pandas(frame).to_batches()
    elif _is(frame, "polars", "LazyFrame"):
        yield from _unsliced(frame.collect_batches())
    elif isinstance(frame, Mapping):
        yield from pa.table(frame).to_batches()
    elif hasattr(frame, "__arrow_c_stream__"):
        yield from pa.RecordBatchReader.from_stream(frame)
    elif isinstance(frame, Iterable) and not isinstance(frame, str | bytes):
        for part in frame:
            yield from _unsliced(part)
    else:
        hint = "Give a DataFrame of pandas or Polars, a table of Arrow, or an iterable of those."
        raise UsageError(f"cannot write a {type(frame).__name__}", (), hint)


def _of_pandas(frame: Any) -> pa.Table:
    """An index counts as columns, unless it only numbers the rows or repeats a column."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    kept = []
    for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
        numbers_rows = level.name is None and level.dtype.kind in "iu"
        if not numbers_rows and not (level.name in frame.columns and level.array.equals(frame[level.name].array)):
            kept.append(level)
    names, arrays = [], []
    for name, values in [*((level.name, level) for level in kept), *frame.items()]:
        names.append("" if name is None else str(name))
        if str(values.dtype).startswith("period"):
            values = values.array.to_timestamp()
        try:
            arrays.append(pa.array(values, from_pandas=True))
        except pa.ArrowException as cause:
            hint = "Make it all numbers with pandas.to_numeric, or all text with astype(str)."
            raise UsageError(f'column "{name}" has no one type', (str(cause),), hint) from cause
    return pa.table(arrays, names=names)

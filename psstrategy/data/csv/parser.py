"""Parses whole CSV records into typed columns."""

import functools

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from psstrategy.data.csv import column_types
from psstrategy.data.csv.layout import CsvLayout, get_column_key
from psstrategy.data.csv.records import MAX_QUOTED_FIELD_BYTES, is_quoted_at_end
from psstrategy.data.source import DataError

_TOTALS_LABELS = ("total", "totals", "grand total", "sum")
_MAX_TOTALS_BYTES = 16 << 10


class CsvParser:
    """For one file. The rows that it returns do not depend on the selected columns or their types,
    because checkpointed offsets refer to them.
    """

    def __init__(self, layout: CsvLayout, label: str) -> None:
        self.layout, self._label = layout, label
        self._field_names = [str(index) for index in range(len(layout.names))]
        self._field_indices = {get_column_key(name): i for i, name in enumerate(layout.names)}

    def has_column(self, name: str) -> bool:
        return get_column_key(name) in self._field_indices

    def check_last_row(self, data: bytes) -> None:
        """Reject the totals that a spreadsheet adds, which would be trained as a sample."""
        line = data[-_MAX_TOTALS_BYTES:].strip().rpartition(b"\n")[2].decode(errors="replace")
        fields = [field.strip(' ":').lower() for field in line.split(self.layout.delimiter)]
        if fields[0] in _TOTALS_LABELS and "" in fields:
            raise DataError(f"{self._label} ends with a row of totals, {line!r:.200}: remove it")

    def parse_rows(self, data: bytes, schema: pa.Schema) -> pa.RecordBatch:
        """Return the columns of `schema`, all of which the file has."""
        indices = [self._field_indices[get_column_key(name)] for name in schema.names]
        if (batch := self._parse_regular_rows(data, schema, indices)) is not None:
            return batch
        text, layout = self.parse_text(data), self.layout
        columns = [
            column_types.convert_column(
                text.column(index), field.type, layout.decimal_point, field.name, self._label
            )
            for index, field in zip(indices, schema, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema) if columns else text.select([])

    def parse_text(self, data: bytes) -> pa.RecordBatch:
        """Return every field as a string, without blank rows and repetitions of the header."""
        try:
            text = self._read_csv(data, dict.fromkeys(self._field_names, pa.string()), True)
        except pa.ArrowInvalid as error:
            hint = ": pass its encoding, such as encoding='cp1252'" if "UTF8" in str(error) else ""
            raise DataError(f"{self._label} cannot be parsed: {error}{hint}") from None
        trimmed_columns = [pc.utf8_trim_whitespace(column) for column in text.columns]
        if self.layout.has_padded_fields:
            text = pa.RecordBatch.from_arrays(trimmed_columns, schema=text.schema)
        is_dropped = _match_rows(trimmed_columns, [""] * text.num_columns)
        if self._has_header(data):
            columns = [pc.utf8_ltrim(trimmed_columns[0], "\ufeff"), *trimmed_columns[1:]]
            is_dropped = pc.or_(is_dropped, _match_rows(columns, self.layout.names))
        return text.filter(pc.invert(is_dropped)) if is_dropped.true_count else text

    def _has_header(self, data: bytes) -> bool:
        """Concatenated files repeat their header. A single name could also be a value."""
        header_line = self.layout.header_line
        return len(self._field_names) > 1 and bool(header_line) and header_line in data

    def _parse_regular_rows(
        self, data: bytes, schema: pa.Schema, indices: list[int]
    ) -> pa.RecordBatch | None:
        """Convert while parsing, which is faster. Return None if any row needs `parse_text`."""
        if not indices or self.layout.has_padded_fields or self._has_header(data):
            return None
        types = {self._field_names[i]: t for i, t in zip(indices, schema.types, strict=True)}
        try:
            batch = self._read_csv(data, types, skip_blank_rows=False)
        except pa.ArrowInvalid:
            return None
        if any(map(column_types.has_large_floats, batch.columns)) or _has_blank_row(batch):
            return None
        return batch.rename_columns(schema.names)

    def _read_csv(
        self, data: bytes, types: dict[str, pa.DataType], skip_blank_rows: bool
    ) -> pa.RecordBatch:
        layout = self.layout
        if is_quoted_at_end(data, layout.delimiter.encode()):
            raise DataError(
                f"{self._label} has a quoted field that is not closed, or is longer than "
                f"{MAX_QUOTED_FIELD_BYTES >> 20} MiB"
            )

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.strip(f'{layout.delimiter} \t"') else "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(data or b"\n"),
            # Segments are parsed in parallel, so each is one block for one thread.
            pyarrow.csv.ReadOptions(
                column_names=self._field_names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                invalid_row_handler=handle_invalid_row if skip_blank_rows else None,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=column_types.NULL_SPELLINGS,
                decimal_point=layout.decimal_point,
            ),
        )
        batches = table.combine_chunks().to_batches()
        return batches[0] if batches else pa.RecordBatch.from_pylist([], schema=table.schema)


def _match_rows(columns: list[pa.Array], values: list[str]) -> pa.Array:
    return functools.reduce(pc.and_, map(pc.equal, columns, values))


def _has_blank_row(batch: pa.RecordBatch) -> bool:
    is_blank = None
    for column in sorted(batch.columns, key=lambda column: column_types.is_text_type(column.type)):
        if column_types.is_text_type(column.type):
            is_empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        else:
            is_empty = column.is_null()
        is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
        if not is_blank.true_count:
            return False
    return True

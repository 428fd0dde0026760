"""A saved position names the same rows in every release. The fixture is never regenerated."""

import json
from pathlib import Path

import fsspec
import pytest

import psstrategy as ps
from psstrategy.consistency.splits.position import SourcePosition
from tests.data.support import LocalLoop, RangeSource, get_ids

FIXTURE = Path(__file__).with_name("saved_positions.json")
ROW_COUNT = 100


def make_source(kind):
    if kind == "user":
        return RangeSource([60, 40])
    url = "memory://saved-position/rows.csv"
    with fsspec.open(url, "w") as file:
        file.write("id\n" + "".join(f"{index}\n" for index in range(ROW_COUNT)))
    return ps.data.CsvSource(url)


@pytest.mark.parametrize("kind", ["user", "csv"])
def test_saved_position_leaves_exactly_the_untrained_rows(kind):
    saved = json.loads(FIXTURE.read_text())[kind]
    position = SourcePosition.from_record(saved["position"])
    (batches,) = LocalLoop(make_source(kind), 8, position=position).train_rounds()
    assert sorted(saved["trained_ids"] + get_ids(batches)) == list(range(ROW_COUNT))

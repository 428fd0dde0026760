import pytest

from tests.support.chaos import MODES, run_chaos_job


@pytest.mark.parametrize("mode", MODES)
def test_every_sample_is_counted_once_under_kills_and_stops(mode, tmp_path):
    result = run_chaos_job(mode, fault_count=4, seed=1, directory=tmp_path)
    assert result.injected_fault_count >= 3
    assert result.violations == []


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_row_of_files_is_counted_once_under_kills_and_stops(mode, tmp_path):
    pytest.importorskip("pyarrow", reason="needs the data extra")
    result = run_chaos_job(mode, fault_count=3, seed=2, directory=tmp_path, reads_files=True)
    assert result.injected_fault_count >= 2
    assert result.violations == []

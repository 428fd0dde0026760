import pytest

pytest.importorskip("pyarrow", reason="needs the data extra")

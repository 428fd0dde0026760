from .csv.source import CsvSource as CsvSource
from .files.parquet import ParquetSource as ParquetSource
from .source import DataError as DataError
from .source import DataSource as DataSource

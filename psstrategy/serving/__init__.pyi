from .interface import ModelVersion as ModelVersion
from .interface import Reader as Reader
from .interface import VersionExpiredError as VersionExpiredError
from .model_reader import ModelReader as ModelReader
from .remote.client import RemoteReader as RemoteReader
from .remote.client import connect_reader as connect_reader

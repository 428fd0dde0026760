from psstrategy.transport.generated import psstrategy_pb2 as _psstrategy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReadRequest(_message.Message):
    __slots__ = ("shard_index", "shard_count", "version_id", "lookups", "dense_table_names", "includes_description", "arrays")
    class Lookup(_message.Message):
        __slots__ = ("table_name", "id_count")
        TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
        ID_COUNT_FIELD_NUMBER: _ClassVar[int]
        table_name: str
        id_count: int
        def __init__(self, table_name: _Optional[str] = ..., id_count: _Optional[int] = ...) -> None: ...
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    DENSE_TABLE_NAMES_FIELD_NUMBER: _ClassVar[int]
    INCLUDES_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    shard_index: int
    shard_count: int
    version_id: int
    lookups: _containers.RepeatedCompositeFieldContainer[ReadRequest.Lookup]
    dense_table_names: _containers.RepeatedScalarFieldContainer[str]
    includes_description: bool
    arrays: bytes
    def __init__(self, shard_index: _Optional[int] = ..., shard_count: _Optional[int] = ..., version_id: _Optional[int] = ..., lookups: _Optional[_Iterable[_Union[ReadRequest.Lookup, _Mapping]]] = ..., dense_table_names: _Optional[_Iterable[str]] = ..., includes_description: bool = ..., arrays: _Optional[bytes] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("outcome", "error", "version_id", "available_version_ids", "dims", "description", "arrays")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OK: _ClassVar[ReadResponse.Outcome]
        INVALID_ARGUMENT: _ClassVar[ReadResponse.Outcome]
        NOT_READY: _ClassVar[ReadResponse.Outcome]
        VERSION_EXPIRED: _ClassVar[ReadResponse.Outcome]
    OK: ReadResponse.Outcome
    INVALID_ARGUMENT: ReadResponse.Outcome
    NOT_READY: ReadResponse.Outcome
    VERSION_EXPIRED: ReadResponse.Outcome
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_VERSION_IDS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    outcome: ReadResponse.Outcome
    error: str
    version_id: int
    available_version_ids: _containers.RepeatedScalarFieldContainer[int]
    dims: _containers.RepeatedScalarFieldContainer[int]
    description: VersionDescription
    arrays: bytes
    def __init__(self, outcome: _Optional[_Union[ReadResponse.Outcome, str]] = ..., error: _Optional[str] = ..., version_id: _Optional[int] = ..., available_version_ids: _Optional[_Iterable[int]] = ..., dims: _Optional[_Iterable[int]] = ..., description: _Optional[_Union[VersionDescription, _Mapping]] = ..., arrays: _Optional[bytes] = ...) -> None: ...

class VersionDescription(_message.Message):
    __slots__ = ("checkpoint_name", "step", "publish_time", "dense_tables", "sparse_tables")
    class DenseTable(_message.Message):
        __slots__ = ("name", "dtype", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    CHECKPOINT_NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_TIME_FIELD_NUMBER: _ClassVar[int]
    DENSE_TABLES_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLES_FIELD_NUMBER: _ClassVar[int]
    checkpoint_name: str
    step: int
    publish_time: float
    dense_tables: _containers.RepeatedCompositeFieldContainer[VersionDescription.DenseTable]
    sparse_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, checkpoint_name: _Optional[str] = ..., step: _Optional[int] = ..., publish_time: _Optional[float] = ..., dense_tables: _Optional[_Iterable[_Union[VersionDescription.DenseTable, _Mapping]]] = ..., sparse_tables: _Optional[_Iterable[str]] = ...) -> None: ...

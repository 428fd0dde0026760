from google.protobuf import empty_pb2 as _empty_pb2
from google.protobuf import wrappers_pb2 as _wrappers_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WireDtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FLOAT32: _ClassVar[WireDtype]
    BFLOAT16: _ClassVar[WireDtype]
    FLOAT16: _ClassVar[WireDtype]

class RowWriteKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ASSIGN: _ClassVar[RowWriteKind]
    OVERWRITE: _ClassVar[RowWriteKind]
    DELETE: _ClassVar[RowWriteKind]
    REPLACE: _ClassVar[RowWriteKind]

class SyncPoint(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENTER: _ClassVar[SyncPoint]
    BARRIER: _ClassVar[SyncPoint]
    LOOP_BARRIER: _ClassVar[SyncPoint]
    LOOP_START: _ClassVar[SyncPoint]
    LOOP_END: _ClassVar[SyncPoint]
    EPOCH_START: _ClassVar[SyncPoint]
    COLLECTIVE: _ClassVar[SyncPoint]
    EVALUATION: _ClassVar[SyncPoint]
FLOAT32: WireDtype
BFLOAT16: WireDtype
FLOAT16: WireDtype
ASSIGN: RowWriteKind
OVERWRITE: RowWriteKind
DELETE: RowWriteKind
REPLACE: RowWriteKind
ENTER: SyncPoint
BARRIER: SyncPoint
LOOP_BARRIER: SyncPoint
LOOP_START: SyncPoint
LOOP_END: SyncPoint
EPOCH_START: SyncPoint
COLLECTIVE: SyncPoint
EVALUATION: SyncPoint

class SessionId(_message.Message):
    __slots__ = ("generation", "rank", "incarnation")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    rank: int
    incarnation: int
    def __init__(self, generation: _Optional[int] = ..., rank: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class TrackedState(_message.Message):
    __slots__ = ("push_count", "serialized_state")
    PUSH_COUNT_FIELD_NUMBER: _ClassVar[int]
    SERIALIZED_STATE_FIELD_NUMBER: _ClassVar[int]
    push_count: int
    serialized_state: str
    def __init__(self, push_count: _Optional[int] = ..., serialized_state: _Optional[str] = ...) -> None: ...

class GradientNoise(_message.Message):
    __slots__ = ("squared_norm", "variance", "standard_error")
    SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    STANDARD_ERROR_FIELD_NUMBER: _ClassVar[int]
    squared_norm: float
    variance: float
    standard_error: float
    def __init__(self, squared_norm: _Optional[float] = ..., variance: _Optional[float] = ..., standard_error: _Optional[float] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("mode", "max_staleness", "geo_steps", "slice_var_up", "split_method", "min_block_size", "enable_dc_asgd", "print_log", "wait_port", "memory_optimize", "fuse_small_tensors", "wire_dtype", "merge_count", "queue_size", "independent_recv", "sends_before_recv", "send_thread_count", "send_wait_times", "sum_merged_gradients", "rpc_timeout_seconds", "rpc_retry_count", "push_thread_count", "dense_read_thread_count", "lookup_thread_count", "server_memory_limit_bytes")
    MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    GEO_STEPS_FIELD_NUMBER: _ClassVar[int]
    SLICE_VAR_UP_FIELD_NUMBER: _ClassVar[int]
    SPLIT_METHOD_FIELD_NUMBER: _ClassVar[int]
    MIN_BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    ENABLE_DC_ASGD_FIELD_NUMBER: _ClassVar[int]
    PRINT_LOG_FIELD_NUMBER: _ClassVar[int]
    WAIT_PORT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_OPTIMIZE_FIELD_NUMBER: _ClassVar[int]
    FUSE_SMALL_TENSORS_FIELD_NUMBER: _ClassVar[int]
    WIRE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    MERGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SIZE_FIELD_NUMBER: _ClassVar[int]
    INDEPENDENT_RECV_FIELD_NUMBER: _ClassVar[int]
    SENDS_BEFORE_RECV_FIELD_NUMBER: _ClassVar[int]
    SEND_THREAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SEND_WAIT_TIMES_FIELD_NUMBER: _ClassVar[int]
    SUM_MERGED_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    RPC_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RPC_RETRY_COUNT_FIELD_NUMBER: _ClassVar[int]
    PUSH_THREAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    DENSE_READ_THREAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_THREAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SERVER_MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    mode: str
    max_staleness: int
    geo_steps: int
    slice_var_up: bool
    split_method: str
    min_block_size: int
    enable_dc_asgd: bool
    print_log: bool
    wait_port: bool
    memory_optimize: bool
    fuse_small_tensors: bool
    wire_dtype: str
    merge_count: int
    queue_size: int
    independent_recv: bool
    sends_before_recv: int
    send_thread_count: int
    send_wait_times: int
    sum_merged_gradients: bool
    rpc_timeout_seconds: float
    rpc_retry_count: int
    push_thread_count: int
    dense_read_thread_count: int
    lookup_thread_count: int
    server_memory_limit_bytes: int
    def __init__(self, mode: _Optional[str] = ..., max_staleness: _Optional[int] = ..., geo_steps: _Optional[int] = ..., slice_var_up: bool = ..., split_method: _Optional[str] = ..., min_block_size: _Optional[int] = ..., enable_dc_asgd: bool = ..., print_log: bool = ..., wait_port: bool = ..., memory_optimize: bool = ..., fuse_small_tensors: bool = ..., wire_dtype: _Optional[str] = ..., merge_count: _Optional[int] = ..., queue_size: _Optional[int] = ..., independent_recv: bool = ..., sends_before_recv: _Optional[int] = ..., send_thread_count: _Optional[int] = ..., send_wait_times: _Optional[int] = ..., sum_merged_gradients: bool = ..., rpc_timeout_seconds: _Optional[float] = ..., rpc_retry_count: _Optional[int] = ..., push_thread_count: _Optional[int] = ..., dense_read_thread_count: _Optional[int] = ..., lookup_thread_count: _Optional[int] = ..., server_memory_limit_bytes: _Optional[int] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "optimizer", "dense", "sparse")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    name: str
    optimizer: OptimizerLayout
    dense: DenseTableSpec
    sparse: SparseTableSpec
    def __init__(self, name: _Optional[str] = ..., optimizer: _Optional[_Union[OptimizerLayout, _Mapping]] = ..., dense: _Optional[_Union[DenseTableSpec, _Mapping]] = ..., sparse: _Optional[_Union[SparseTableSpec, _Mapping]] = ...) -> None: ...

class DenseTableSpec(_message.Message):
    __slots__ = ("shape", "dtype")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class SparseTableSpec(_message.Message):
    __slots__ = ("dim", "init_std", "non_negative_seed", "negative_seed", "admit_after", "max_age", "max_rows", "initializer")
    DIM_FIELD_NUMBER: _ClassVar[int]
    INIT_STD_FIELD_NUMBER: _ClassVar[int]
    NON_NEGATIVE_SEED_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_SEED_FIELD_NUMBER: _ClassVar[int]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    INITIALIZER_FIELD_NUMBER: _ClassVar[int]
    dim: int
    init_std: float
    non_negative_seed: int
    negative_seed: int
    admit_after: int
    max_age: int
    max_rows: int
    initializer: Initializer
    def __init__(self, dim: _Optional[int] = ..., init_std: _Optional[float] = ..., non_negative_seed: _Optional[int] = ..., negative_seed: _Optional[int] = ..., admit_after: _Optional[int] = ..., max_age: _Optional[int] = ..., max_rows: _Optional[int] = ..., initializer: _Optional[_Union[Initializer, _Mapping]] = ...) -> None: ...

class Initializer(_message.Message):
    __slots__ = ("distribution", "offset", "scale", "min_score", "max_score", "stream_key")
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    MIN_SCORE_FIELD_NUMBER: _ClassVar[int]
    MAX_SCORE_FIELD_NUMBER: _ClassVar[int]
    STREAM_KEY_FIELD_NUMBER: _ClassVar[int]
    distribution: str
    offset: float
    scale: float
    min_score: float
    max_score: float
    stream_key: int
    def __init__(self, distribution: _Optional[str] = ..., offset: _Optional[float] = ..., scale: _Optional[float] = ..., min_score: _Optional[float] = ..., max_score: _Optional[float] = ..., stream_key: _Optional[int] = ...) -> None: ...

class OptimizerLayout(_message.Message):
    __slots__ = ("kind", "has_momentum", "uses_amsgrad", "initial_accumulator_value", "catch_up_decay")
    KIND_FIELD_NUMBER: _ClassVar[int]
    HAS_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    USES_AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_DECAY_FIELD_NUMBER: _ClassVar[int]
    kind: str
    has_momentum: bool
    uses_amsgrad: bool
    initial_accumulator_value: float
    catch_up_decay: str
    def __init__(self, kind: _Optional[str] = ..., has_momentum: bool = ..., uses_amsgrad: bool = ..., initial_accumulator_value: _Optional[float] = ..., catch_up_decay: _Optional[str] = ...) -> None: ...

class DenseSlice(_message.Message):
    __slots__ = ("shard_index", "start", "stop")
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    shard_index: int
    start: int
    stop: int
    def __init__(self, shard_index: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class PushPullRequest(_message.Message):
    __slots__ = ("chunk", "handshake", "handshake_ack", "new_segments", "array_locations", "staged_push", "commit_sequence_number", "initialize_table_id", "pull", "reduction", "row_request", "optimizer_state")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_ACK_FIELD_NUMBER: _ClassVar[int]
    NEW_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    STAGED_PUSH_FIELD_NUMBER: _ClassVar[int]
    COMMIT_SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    INITIALIZE_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    ROW_REQUEST_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STATE_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    handshake: Handshake
    handshake_ack: HandshakeAck
    new_segments: _containers.RepeatedCompositeFieldContainer[SharedMemorySegment]
    array_locations: _containers.RepeatedScalarFieldContainer[int]
    staged_push: Push
    commit_sequence_number: int
    initialize_table_id: int
    pull: Pull
    reduction: ReductionRequest
    row_request: RowRequest
    optimizer_state: OptimizerStateRequest
    def __init__(self, chunk: _Optional[bytes] = ..., handshake: _Optional[_Union[Handshake, _Mapping]] = ..., handshake_ack: _Optional[_Union[HandshakeAck, _Mapping]] = ..., new_segments: _Optional[_Iterable[_Union[SharedMemorySegment, _Mapping]]] = ..., array_locations: _Optional[_Iterable[int]] = ..., staged_push: _Optional[_Union[Push, _Mapping]] = ..., commit_sequence_number: _Optional[int] = ..., initialize_table_id: _Optional[int] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., reduction: _Optional[_Union[ReductionRequest, _Mapping]] = ..., row_request: _Optional[_Union[RowRequest, _Mapping]] = ..., optimizer_state: _Optional[_Union[OptimizerStateRequest, _Mapping]] = ...) -> None: ...

class PushPullResponse(_message.Message):
    __slots__ = ("chunk", "handshake", "rejection_reason", "commit_wait_seconds", "global_step", "worker_step", "table_usages", "has_overflow", "reduction", "is_round_aborted", "training_worker_count", "row_response", "has_unread_row_writes", "update_counts")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    REJECTION_REASON_FIELD_NUMBER: _ClassVar[int]
    COMMIT_WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    TABLE_USAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    IS_ROUND_ABORTED_FIELD_NUMBER: _ClassVar[int]
    TRAINING_WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    ROW_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    HAS_UNREAD_ROW_WRITES_FIELD_NUMBER: _ClassVar[int]
    UPDATE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    handshake: HandshakeResponse
    rejection_reason: str
    commit_wait_seconds: float
    global_step: int
    worker_step: int
    table_usages: _containers.RepeatedCompositeFieldContainer[TableUsage]
    has_overflow: bool
    reduction: ReductionResult
    is_round_aborted: bool
    training_worker_count: int
    row_response: RowResponse
    has_unread_row_writes: bool
    update_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, chunk: _Optional[bytes] = ..., handshake: _Optional[_Union[HandshakeResponse, _Mapping]] = ..., rejection_reason: _Optional[str] = ..., commit_wait_seconds: _Optional[float] = ..., global_step: _Optional[int] = ..., worker_step: _Optional[int] = ..., table_usages: _Optional[_Iterable[_Union[TableUsage, _Mapping]]] = ..., has_overflow: bool = ..., reduction: _Optional[_Union[ReductionResult, _Mapping]] = ..., is_round_aborted: bool = ..., training_worker_count: _Optional[int] = ..., row_response: _Optional[_Union[RowResponse, _Mapping]] = ..., has_unread_row_writes: bool = ..., update_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Handshake(_message.Message):
    __slots__ = ("session", "stream_index", "first_segment", "data_socket")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STREAM_INDEX_FIELD_NUMBER: _ClassVar[int]
    FIRST_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    DATA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    stream_index: int
    first_segment: SharedMemorySegment
    data_socket: DataSocketRequest
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., stream_index: _Optional[int] = ..., first_segment: _Optional[_Union[SharedMemorySegment, _Mapping]] = ..., data_socket: _Optional[_Union[DataSocketRequest, _Mapping]] = ...) -> None: ...

class HandshakeResponse(_message.Message):
    __slots__ = ("uses_shared_memory", "data_socket")
    USES_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    DATA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    uses_shared_memory: bool
    data_socket: DataSocketOffer
    def __init__(self, uses_shared_memory: bool = ..., data_socket: _Optional[_Union[DataSocketOffer, _Mapping]] = ...) -> None: ...

class HandshakeAck(_message.Message):
    __slots__ = ("uses_data_socket",)
    USES_DATA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    uses_data_socket: bool
    def __init__(self, uses_data_socket: bool = ...) -> None: ...

class DataSocketRequest(_message.Message):
    __slots__ = ("grpc_port", "is_loopback")
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    IS_LOOPBACK_FIELD_NUMBER: _ClassVar[int]
    grpc_port: int
    is_loopback: bool
    def __init__(self, grpc_port: _Optional[int] = ..., is_loopback: bool = ...) -> None: ...

class DataSocketOffer(_message.Message):
    __slots__ = ("unix_socket_name", "tcp_port", "client_token", "server_token")
    UNIX_SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SERVER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    unix_socket_name: bytes
    tcp_port: int
    client_token: bytes
    server_token: bytes
    def __init__(self, unix_socket_name: _Optional[bytes] = ..., tcp_port: _Optional[int] = ..., client_token: _Optional[bytes] = ..., server_token: _Optional[bytes] = ...) -> None: ...

class SharedMemorySegment(_message.Message):
    __slots__ = ("pid", "file_descriptor", "nonce")
    PID_FIELD_NUMBER: _ClassVar[int]
    FILE_DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    file_descriptor: int
    nonce: bytes
    def __init__(self, pid: _Optional[int] = ..., file_descriptor: _Optional[int] = ..., nonce: _Optional[bytes] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("sequence_number", "weight", "dtype", "dense_table_ids", "dense_hyperparameters", "sparse_gradients", "metadata", "sync_step", "replaced_table_ids", "assigned_table_ids", "added_table_ids", "reduced_incarnations")
    SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DENSE_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    DENSE_HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SPARSE_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SYNC_STEP_FIELD_NUMBER: _ClassVar[int]
    REPLACED_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    ASSIGNED_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    ADDED_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    REDUCED_INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    sequence_number: int
    weight: float
    dtype: WireDtype
    dense_table_ids: bytes
    dense_hyperparameters: bytes
    sparse_gradients: _containers.RepeatedCompositeFieldContainer[SparseGradient]
    metadata: PushMetadata
    sync_step: int
    replaced_table_ids: _containers.RepeatedScalarFieldContainer[int]
    assigned_table_ids: bytes
    added_table_ids: _containers.RepeatedScalarFieldContainer[int]
    reduced_incarnations: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence_number: _Optional[int] = ..., weight: _Optional[float] = ..., dtype: _Optional[_Union[WireDtype, str]] = ..., dense_table_ids: _Optional[bytes] = ..., dense_hyperparameters: _Optional[bytes] = ..., sparse_gradients: _Optional[_Iterable[_Union[SparseGradient, _Mapping]]] = ..., metadata: _Optional[_Union[PushMetadata, _Mapping]] = ..., sync_step: _Optional[int] = ..., replaced_table_ids: _Optional[_Iterable[int]] = ..., assigned_table_ids: _Optional[bytes] = ..., added_table_ids: _Optional[_Iterable[int]] = ..., reduced_incarnations: _Optional[_Iterable[int]] = ...) -> None: ...

class ReductionRequest(_message.Message):
    __slots__ = ("index", "loss", "computes_norm", "excluded_table_ids")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    COMPUTES_NORM_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    index: int
    loss: float
    computes_norm: bool
    excluded_table_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, index: _Optional[int] = ..., loss: _Optional[float] = ..., computes_norm: bool = ..., excluded_table_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ReductionResult(_message.Message):
    __slots__ = ("incarnations", "is_leader", "squared_norm", "loss", "table_ids")
    INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    IS_LEADER_FIELD_NUMBER: _ClassVar[int]
    SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    incarnations: _containers.RepeatedScalarFieldContainer[int]
    is_leader: bool
    squared_norm: float
    loss: float
    table_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, incarnations: _Optional[_Iterable[int]] = ..., is_leader: bool = ..., squared_norm: _Optional[float] = ..., loss: _Optional[float] = ..., table_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class OptimizerStateRequest(_message.Message):
    __slots__ = ("operation", "blocks")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COUNT: _ClassVar[OptimizerStateRequest.Operation]
        READ: _ClassVar[OptimizerStateRequest.Operation]
        WRITE: _ClassVar[OptimizerStateRequest.Operation]
    COUNT: OptimizerStateRequest.Operation
    READ: OptimizerStateRequest.Operation
    WRITE: OptimizerStateRequest.Operation
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    operation: OptimizerStateRequest.Operation
    blocks: _containers.RepeatedCompositeFieldContainer[OptimizerStateBlock]
    def __init__(self, operation: _Optional[_Union[OptimizerStateRequest.Operation, str]] = ..., blocks: _Optional[_Iterable[_Union[OptimizerStateBlock, _Mapping]]] = ...) -> None: ...

class OptimizerStateBlock(_message.Message):
    __slots__ = ("table_id", "row_count", "update_count")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_COUNT_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    row_count: int
    update_count: int
    def __init__(self, table_id: _Optional[int] = ..., row_count: _Optional[int] = ..., update_count: _Optional[int] = ...) -> None: ...

class SparseGradient(_message.Message):
    __slots__ = ("table_id", "row_count", "hyperparameters", "decay_exponent")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DECAY_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    row_count: int
    hyperparameters: bytes
    decay_exponent: float
    def __init__(self, table_id: _Optional[int] = ..., row_count: _Optional[int] = ..., hyperparameters: _Optional[bytes] = ..., decay_exponent: _Optional[float] = ...) -> None: ...

class PushMetadata(_message.Message):
    __slots__ = ("losses", "sample_counts", "sample_ranges", "push_count", "worker_step", "observed_global_step", "tracked_state", "gradient_noise", "data_position", "batch_push_counts")
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RANGES_FIELD_NUMBER: _ClassVar[int]
    PUSH_COUNT_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NOISE_FIELD_NUMBER: _ClassVar[int]
    DATA_POSITION_FIELD_NUMBER: _ClassVar[int]
    BATCH_PUSH_COUNTS_FIELD_NUMBER: _ClassVar[int]
    losses: _containers.RepeatedScalarFieldContainer[float]
    sample_counts: _containers.RepeatedScalarFieldContainer[float]
    sample_ranges: _containers.RepeatedScalarFieldContainer[int]
    push_count: int
    worker_step: int
    observed_global_step: int
    tracked_state: TrackedState
    gradient_noise: GradientNoise
    data_position: DataPosition
    batch_push_counts: BatchPushCounts
    def __init__(self, losses: _Optional[_Iterable[float]] = ..., sample_counts: _Optional[_Iterable[float]] = ..., sample_ranges: _Optional[_Iterable[int]] = ..., push_count: _Optional[int] = ..., worker_step: _Optional[int] = ..., observed_global_step: _Optional[int] = ..., tracked_state: _Optional[_Union[TrackedState, _Mapping]] = ..., gradient_noise: _Optional[_Union[GradientNoise, _Mapping]] = ..., data_position: _Optional[_Union[DataPosition, _Mapping]] = ..., batch_push_counts: _Optional[_Union[BatchPushCounts, _Mapping]] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("dtype", "dense_table_ids", "lookups", "usage_table_ids")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DENSE_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    USAGE_TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    dtype: WireDtype
    dense_table_ids: bytes
    lookups: _containers.RepeatedCompositeFieldContainer[SparseLookup]
    usage_table_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[_Union[WireDtype, str]] = ..., dense_table_ids: _Optional[bytes] = ..., lookups: _Optional[_Iterable[_Union[SparseLookup, _Mapping]]] = ..., usage_table_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SparseLookup(_message.Message):
    __slots__ = ("table_id", "row_count")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    row_count: int
    def __init__(self, table_id: _Optional[int] = ..., row_count: _Optional[int] = ...) -> None: ...

class TableUsage(_message.Message):
    __slots__ = ("row_count", "size_bytes")
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    row_count: int
    size_bytes: int
    def __init__(self, row_count: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class RowRequest(_message.Message):
    __slots__ = ("chunk", "discarded_write_number", "scan", "acknowledged_notice_count")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DISCARDED_WRITE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_NOTICE_COUNT_FIELD_NUMBER: _ClassVar[int]
    chunk: RowWriteChunk
    discarded_write_number: int
    scan: RowScan
    acknowledged_notice_count: int
    def __init__(self, chunk: _Optional[_Union[RowWriteChunk, _Mapping]] = ..., discarded_write_number: _Optional[int] = ..., scan: _Optional[_Union[RowScan, _Mapping]] = ..., acknowledged_notice_count: _Optional[int] = ...) -> None: ...

class RowWriteChunk(_message.Message):
    __slots__ = ("write_number", "chunk_index", "table_id", "kind", "row_count", "is_initialization")
    WRITE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_INDEX_FIELD_NUMBER: _ClassVar[int]
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_INITIALIZATION_FIELD_NUMBER: _ClassVar[int]
    write_number: int
    chunk_index: int
    table_id: int
    kind: RowWriteKind
    row_count: int
    is_initialization: bool
    def __init__(self, write_number: _Optional[int] = ..., chunk_index: _Optional[int] = ..., table_id: _Optional[int] = ..., kind: _Optional[_Union[RowWriteKind, str]] = ..., row_count: _Optional[int] = ..., is_initialization: bool = ...) -> None: ...

class RowScan(_message.Message):
    __slots__ = ("table_id", "start_key", "stop_key", "capacity")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    START_KEY_FIELD_NUMBER: _ClassVar[int]
    STOP_KEY_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    start_key: int
    stop_key: int
    capacity: int
    def __init__(self, table_id: _Optional[int] = ..., start_key: _Optional[int] = ..., stop_key: _Optional[int] = ..., capacity: _Optional[int] = ...) -> None: ...

class RowResponse(_message.Message):
    __slots__ = ("scanned_row_count", "table_row_count", "notice")
    SCANNED_ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    TABLE_ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    scanned_row_count: int
    table_row_count: int
    notice: RowWriteNotice
    def __init__(self, scanned_row_count: _Optional[int] = ..., table_row_count: _Optional[int] = ..., notice: _Optional[_Union[RowWriteNotice, _Mapping]] = ...) -> None: ...

class RowWriteNotice(_message.Message):
    __slots__ = ("table_id", "ids", "resets_optimizer_state")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    RESETS_OPTIMIZER_STATE_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    ids: bytes
    resets_optimizer_state: bool
    def __init__(self, table_id: _Optional[int] = ..., ids: _Optional[bytes] = ..., resets_optimizer_state: bool = ...) -> None: ...

class ResetRequest(_message.Message):
    __slots__ = ("generation", "shard_index", "shard_count", "settings", "probe_file_name", "checkpoint_name", "tables", "step_counters", "coordinator_address")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FILE_NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNTERS_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    shard_index: int
    shard_count: int
    settings: Settings
    probe_file_name: str
    checkpoint_name: str
    tables: _containers.RepeatedCompositeFieldContainer[TableAssignment]
    step_counters: StepCounters
    coordinator_address: str
    def __init__(self, generation: _Optional[int] = ..., shard_index: _Optional[int] = ..., shard_count: _Optional[int] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., probe_file_name: _Optional[str] = ..., checkpoint_name: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[TableAssignment, _Mapping]]] = ..., step_counters: _Optional[_Union[StepCounters, _Mapping]] = ..., coordinator_address: _Optional[str] = ...) -> None: ...

class StepCounters(_message.Message):
    __slots__ = ("global_step", "worker_step", "sample_count")
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    global_step: int
    worker_step: int
    sample_count: float
    def __init__(self, global_step: _Optional[int] = ..., worker_step: _Optional[int] = ..., sample_count: _Optional[float] = ...) -> None: ...

class ResetResponse(_message.Message):
    __slots__ = ("corruption_reason",)
    CORRUPTION_REASON_FIELD_NUMBER: _ClassVar[int]
    corruption_reason: str
    def __init__(self, corruption_reason: _Optional[str] = ...) -> None: ...

class TableAssignment(_message.Message):
    __slots__ = ("table_id", "spec", "dense_slice")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DENSE_SLICE_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    spec: TableSpec
    dense_slice: DenseSlice
    def __init__(self, table_id: _Optional[int] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., dense_slice: _Optional[_Union[DenseSlice, _Mapping]] = ...) -> None: ...

class AddTableRequest(_message.Message):
    __slots__ = ("generation", "table", "warm_start")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WARM_START_FIELD_NUMBER: _ClassVar[int]
    generation: int
    table: TableAssignment
    warm_start: WarmStartReference
    def __init__(self, generation: _Optional[int] = ..., table: _Optional[_Union[TableAssignment, _Mapping]] = ..., warm_start: _Optional[_Union[WarmStartReference, _Mapping]] = ...) -> None: ...

class WarmStartReference(_message.Message):
    __slots__ = ("url", "version")
    URL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    url: str
    version: str
    def __init__(self, url: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class WarmStartOptions(_message.Message):
    __slots__ = ("url", "exclude_patterns")
    URL_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    url: str
    exclude_patterns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, url: _Optional[str] = ..., exclude_patterns: _Optional[_Iterable[str]] = ...) -> None: ...

class PauseCommitsRequest(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class PauseCommitsResponse(_message.Message):
    __slots__ = ("applied_sequence_numbers",)
    class AppliedSequenceNumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    APPLIED_SEQUENCE_NUMBERS_FIELD_NUMBER: _ClassVar[int]
    applied_sequence_numbers: _containers.ScalarMap[int, int]
    def __init__(self, applied_sequence_numbers: _Optional[_Mapping[int, int]] = ...) -> None: ...

class RollForwardRequest(_message.Message):
    __slots__ = ("generation", "applied_sequence_numbers")
    class AppliedSequenceNumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    APPLIED_SEQUENCE_NUMBERS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    applied_sequence_numbers: _containers.ScalarMap[int, int]
    def __init__(self, generation: _Optional[int] = ..., applied_sequence_numbers: _Optional[_Mapping[int, int]] = ...) -> None: ...

class ResumeCommitsRequest(_message.Message):
    __slots__ = ("generation", "applied_sequence_numbers", "members", "snapshot", "row_writes")
    class AppliedSequenceNumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    APPLIED_SEQUENCE_NUMBERS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ROW_WRITES_FIELD_NUMBER: _ClassVar[int]
    generation: int
    applied_sequence_numbers: _containers.ScalarMap[int, int]
    members: _containers.RepeatedCompositeFieldContainer[MemberInfo]
    snapshot: SnapshotSpec
    row_writes: _containers.RepeatedCompositeFieldContainer[RowWriteCommit]
    def __init__(self, generation: _Optional[int] = ..., applied_sequence_numbers: _Optional[_Mapping[int, int]] = ..., members: _Optional[_Iterable[_Union[MemberInfo, _Mapping]]] = ..., snapshot: _Optional[_Union[SnapshotSpec, _Mapping]] = ..., row_writes: _Optional[_Iterable[_Union[RowWriteCommit, _Mapping]]] = ...) -> None: ...

class RowWriteCommit(_message.Message):
    __slots__ = ("incarnation", "write_number", "is_applied", "inserts_only_missing_rows")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    WRITE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    IS_APPLIED_FIELD_NUMBER: _ClassVar[int]
    INSERTS_ONLY_MISSING_ROWS_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    write_number: int
    is_applied: bool
    inserts_only_missing_rows: bool
    def __init__(self, incarnation: _Optional[int] = ..., write_number: _Optional[int] = ..., is_applied: bool = ..., inserts_only_missing_rows: bool = ...) -> None: ...

class MemberInfo(_message.Message):
    __slots__ = ("rank", "incarnation", "is_active", "join_order")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    IS_ACTIVE_FIELD_NUMBER: _ClassVar[int]
    JOIN_ORDER_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    is_active: bool
    join_order: int
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., is_active: bool = ..., join_order: _Optional[int] = ...) -> None: ...

class SnapshotSpec(_message.Message):
    __slots__ = ("checkpoint_name", "is_incremental", "table_ids", "tag")
    CHECKPOINT_NAME_FIELD_NUMBER: _ClassVar[int]
    IS_INCREMENTAL_FIELD_NUMBER: _ClassVar[int]
    TABLE_IDS_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    checkpoint_name: str
    is_incremental: bool
    table_ids: _containers.RepeatedScalarFieldContainer[int]
    tag: str
    def __init__(self, checkpoint_name: _Optional[str] = ..., is_incremental: bool = ..., table_ids: _Optional[_Iterable[int]] = ..., tag: _Optional[str] = ...) -> None: ...

class ReadProgressRequest(_message.Message):
    __slots__ = ("generation", "acknowledged_sequence_number")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    generation: int
    acknowledged_sequence_number: int
    def __init__(self, generation: _Optional[int] = ..., acknowledged_sequence_number: _Optional[int] = ...) -> None: ...

class ReadProgressResponse(_message.Message):
    __slots__ = ("reports",)
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[ProgressReport]
    def __init__(self, reports: _Optional[_Iterable[_Union[ProgressReport, _Mapping]]] = ...) -> None: ...

class ProgressReport(_message.Message):
    __slots__ = ("sequence_number", "counters", "applied_group_count", "steps", "sample_ranges", "workers")
    class Worker(_message.Message):
        __slots__ = ("incarnation", "push_count", "step_count", "sample_count", "tracked_states", "data_position", "batch_push_counts")
        INCARNATION_FIELD_NUMBER: _ClassVar[int]
        PUSH_COUNT_FIELD_NUMBER: _ClassVar[int]
        STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
        TRACKED_STATES_FIELD_NUMBER: _ClassVar[int]
        DATA_POSITION_FIELD_NUMBER: _ClassVar[int]
        BATCH_PUSH_COUNTS_FIELD_NUMBER: _ClassVar[int]
        incarnation: int
        push_count: int
        step_count: int
        sample_count: float
        tracked_states: _containers.RepeatedCompositeFieldContainer[TrackedState]
        data_position: DataPosition
        batch_push_counts: BatchPushCounts
        def __init__(self, incarnation: _Optional[int] = ..., push_count: _Optional[int] = ..., step_count: _Optional[int] = ..., sample_count: _Optional[float] = ..., tracked_states: _Optional[_Iterable[_Union[TrackedState, _Mapping]]] = ..., data_position: _Optional[_Union[DataPosition, _Mapping]] = ..., batch_push_counts: _Optional[_Union[BatchPushCounts, _Mapping]] = ...) -> None: ...
    SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    APPLIED_GROUP_COUNT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RANGES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    sequence_number: int
    counters: StepCounters
    applied_group_count: int
    steps: _containers.RepeatedCompositeFieldContainer[StepRecord]
    sample_ranges: _containers.RepeatedScalarFieldContainer[int]
    workers: _containers.RepeatedCompositeFieldContainer[ProgressReport.Worker]
    def __init__(self, sequence_number: _Optional[int] = ..., counters: _Optional[_Union[StepCounters, _Mapping]] = ..., applied_group_count: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[StepRecord, _Mapping]]] = ..., sample_ranges: _Optional[_Iterable[int]] = ..., workers: _Optional[_Iterable[_Union[ProgressReport.Worker, _Mapping]]] = ...) -> None: ...

class ListPendingPushesRequest(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class ListPendingPushesResponse(_message.Message):
    __slots__ = ("pushes",)
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    pushes: _containers.RepeatedCompositeFieldContainer[PendingPush]
    def __init__(self, pushes: _Optional[_Iterable[_Union[PendingPush, _Mapping]]] = ...) -> None: ...

class PendingPush(_message.Message):
    __slots__ = ("rank", "is_committed", "awaited_ranks")
    RANK_FIELD_NUMBER: _ClassVar[int]
    IS_COMMITTED_FIELD_NUMBER: _ClassVar[int]
    AWAITED_RANKS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    is_committed: bool
    awaited_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[int] = ..., is_committed: bool = ..., awaited_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class WaitForCheckpointPartRequest(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class WaitForCheckpointPartResponse(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: CheckpointPart
    def __init__(self, part: _Optional[_Union[CheckpointPart, _Mapping]] = ...) -> None: ...

class CheckpointPart(_message.Message):
    __slots__ = ("shard_index", "sparse_tables", "dense_tables", "files", "non_finite_table_names")
    class SparseTable(_message.Message):
        __slots__ = ("name", "update_count", "is_full", "row_count", "written_row_count", "removed_row_count", "decay_clock")
        NAME_FIELD_NUMBER: _ClassVar[int]
        UPDATE_COUNT_FIELD_NUMBER: _ClassVar[int]
        IS_FULL_FIELD_NUMBER: _ClassVar[int]
        ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
        WRITTEN_ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
        REMOVED_ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
        DECAY_CLOCK_FIELD_NUMBER: _ClassVar[int]
        name: str
        update_count: int
        is_full: bool
        row_count: int
        written_row_count: int
        removed_row_count: int
        decay_clock: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, name: _Optional[str] = ..., update_count: _Optional[int] = ..., is_full: bool = ..., row_count: _Optional[int] = ..., written_row_count: _Optional[int] = ..., removed_row_count: _Optional[int] = ..., decay_clock: _Optional[_Iterable[float]] = ...) -> None: ...
    class DenseTable(_message.Message):
        __slots__ = ("name", "update_count", "slot_count")
        NAME_FIELD_NUMBER: _ClassVar[int]
        UPDATE_COUNT_FIELD_NUMBER: _ClassVar[int]
        SLOT_COUNT_FIELD_NUMBER: _ClassVar[int]
        name: str
        update_count: int
        slot_count: int
        def __init__(self, name: _Optional[str] = ..., update_count: _Optional[int] = ..., slot_count: _Optional[int] = ...) -> None: ...
    class Block(_message.Message):
        __slots__ = ("table_name", "kind", "start", "stop")
        TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        STOP_FIELD_NUMBER: _ClassVar[int]
        table_name: str
        kind: str
        start: int
        stop: int
        def __init__(self, table_name: _Optional[str] = ..., kind: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...
    class File(_message.Message):
        __slots__ = ("name", "size_bytes", "checksum", "blocks")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        name: str
        size_bytes: int
        checksum: str
        blocks: _containers.RepeatedCompositeFieldContainer[CheckpointPart.Block]
        def __init__(self, name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., checksum: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[CheckpointPart.Block, _Mapping]]] = ...) -> None: ...
    SHARD_INDEX_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLES_FIELD_NUMBER: _ClassVar[int]
    DENSE_TABLES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_TABLE_NAMES_FIELD_NUMBER: _ClassVar[int]
    shard_index: int
    sparse_tables: _containers.RepeatedCompositeFieldContainer[CheckpointPart.SparseTable]
    dense_tables: _containers.RepeatedCompositeFieldContainer[CheckpointPart.DenseTable]
    files: _containers.RepeatedCompositeFieldContainer[CheckpointPart.File]
    non_finite_table_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, shard_index: _Optional[int] = ..., sparse_tables: _Optional[_Iterable[_Union[CheckpointPart.SparseTable, _Mapping]]] = ..., dense_tables: _Optional[_Iterable[_Union[CheckpointPart.DenseTable, _Mapping]]] = ..., files: _Optional[_Iterable[_Union[CheckpointPart.File, _Mapping]]] = ..., non_finite_table_names: _Optional[_Iterable[str]] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ("generation", "idle_seconds")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    idle_seconds: float
    def __init__(self, generation: _Optional[int] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("stats",)
    STATS_FIELD_NUMBER: _ClassVar[int]
    stats: ServerStats
    def __init__(self, stats: _Optional[_Union[ServerStats, _Mapping]] = ...) -> None: ...

class ServerStats(_message.Message):
    __slots__ = ("server_index", "address", "pid", "host", "memory_bytes", "peak_memory_bytes", "busy_seconds", "stalled_seconds", "cpu_seconds", "core_count", "noise_estimate", "received_bytes", "sent_bytes", "tables")
    class Table(_message.Message):
        __slots__ = ("name", "usage")
        NAME_FIELD_NUMBER: _ClassVar[int]
        USAGE_FIELD_NUMBER: _ClassVar[int]
        name: str
        usage: TableUsage
        def __init__(self, name: _Optional[str] = ..., usage: _Optional[_Union[TableUsage, _Mapping]] = ...) -> None: ...
    SERVER_INDEX_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CORE_COUNT_FIELD_NUMBER: _ClassVar[int]
    NOISE_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    server_index: int
    address: str
    pid: int
    host: str
    memory_bytes: int
    peak_memory_bytes: int
    busy_seconds: float
    stalled_seconds: float
    cpu_seconds: float
    core_count: int
    noise_estimate: ShardNoiseEstimate
    received_bytes: int
    sent_bytes: int
    tables: _containers.RepeatedCompositeFieldContainer[ServerStats.Table]
    def __init__(self, server_index: _Optional[int] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., host: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., peak_memory_bytes: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., stalled_seconds: _Optional[float] = ..., cpu_seconds: _Optional[float] = ..., core_count: _Optional[int] = ..., noise_estimate: _Optional[_Union[ShardNoiseEstimate, _Mapping]] = ..., received_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[ServerStats.Table, _Mapping]]] = ...) -> None: ...

class SampleGradientNoiseRequest(_message.Message):
    __slots__ = ("generation", "round_count", "sampling_interval")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ROUND_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    generation: int
    round_count: int
    sampling_interval: int
    def __init__(self, generation: _Optional[int] = ..., round_count: _Optional[int] = ..., sampling_interval: _Optional[int] = ...) -> None: ...

class SampleGradientNoiseResponse(_message.Message):
    __slots__ = ("estimate",)
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    estimate: ShardNoiseEstimate
    def __init__(self, estimate: _Optional[_Union[ShardNoiseEstimate, _Mapping]] = ...) -> None: ...

class ShardNoiseEstimate(_message.Message):
    __slots__ = ("noise", "covers_whole_model", "samples_per_weight")
    NOISE_FIELD_NUMBER: _ClassVar[int]
    COVERS_WHOLE_MODEL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    noise: GradientNoise
    covers_whole_model: bool
    samples_per_weight: float
    def __init__(self, noise: _Optional[_Union[GradientNoise, _Mapping]] = ..., covers_whole_model: bool = ..., samples_per_weight: _Optional[float] = ...) -> None: ...

class ShutdownRequest(_message.Message):
    __slots__ = ("failure_reason",)
    FAILURE_REASON_FIELD_NUMBER: _ClassVar[int]
    failure_reason: str
    def __init__(self, failure_reason: _Optional[str] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("rank", "client_id", "host", "pid", "worker_count", "server_count", "strategy_document", "settings", "is_rejoin", "required_push_count", "barrier_count", "has_checkpoint", "warm_start", "required_global_step", "instance_id", "origin")
    RANK_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    SERVER_COUNT_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    IS_REJOIN_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_PUSH_COUNT_FIELD_NUMBER: _ClassVar[int]
    BARRIER_COUNT_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    WARM_START_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    rank: int
    client_id: int
    host: str
    pid: int
    worker_count: int
    server_count: int
    strategy_document: str
    settings: Settings
    is_rejoin: bool
    required_push_count: int
    barrier_count: int
    has_checkpoint: bool
    warm_start: WarmStartOptions
    required_global_step: int
    instance_id: int
    origin: str
    def __init__(self, rank: _Optional[int] = ..., client_id: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., worker_count: _Optional[int] = ..., server_count: _Optional[int] = ..., strategy_document: _Optional[str] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., is_rejoin: bool = ..., required_push_count: _Optional[int] = ..., barrier_count: _Optional[int] = ..., has_checkpoint: bool = ..., warm_start: _Optional[_Union[WarmStartOptions, _Mapping]] = ..., required_global_step: _Optional[int] = ..., instance_id: _Optional[int] = ..., origin: _Optional[str] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("session", "worker_count", "is_recoverable", "is_late_joiner", "push_count", "worker_step", "tracked_state", "next_loop_id", "restored_table_names", "initial_table_names", "may_repeat_pushes", "warm_start_summary", "pending_warm_start_table_names", "data_position", "unfinished_position")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_RECOVERABLE_FIELD_NUMBER: _ClassVar[int]
    IS_LATE_JOINER_FIELD_NUMBER: _ClassVar[int]
    PUSH_COUNT_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    NEXT_LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    RESTORED_TABLE_NAMES_FIELD_NUMBER: _ClassVar[int]
    INITIAL_TABLE_NAMES_FIELD_NUMBER: _ClassVar[int]
    MAY_REPEAT_PUSHES_FIELD_NUMBER: _ClassVar[int]
    WARM_START_SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PENDING_WARM_START_TABLE_NAMES_FIELD_NUMBER: _ClassVar[int]
    DATA_POSITION_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_POSITION_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    worker_count: int
    is_recoverable: bool
    is_late_joiner: bool
    push_count: int
    worker_step: int
    tracked_state: str
    next_loop_id: LoopId
    restored_table_names: _containers.RepeatedScalarFieldContainer[str]
    initial_table_names: _containers.RepeatedScalarFieldContainer[str]
    may_repeat_pushes: bool
    warm_start_summary: str
    pending_warm_start_table_names: _containers.RepeatedScalarFieldContainer[str]
    data_position: DataPosition
    unfinished_position: DataPosition
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., worker_count: _Optional[int] = ..., is_recoverable: bool = ..., is_late_joiner: bool = ..., push_count: _Optional[int] = ..., worker_step: _Optional[int] = ..., tracked_state: _Optional[str] = ..., next_loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., restored_table_names: _Optional[_Iterable[str]] = ..., initial_table_names: _Optional[_Iterable[str]] = ..., may_repeat_pushes: bool = ..., warm_start_summary: _Optional[str] = ..., pending_warm_start_table_names: _Optional[_Iterable[str]] = ..., data_position: _Optional[_Union[DataPosition, _Mapping]] = ..., unfinished_position: _Optional[_Union[DataPosition, _Mapping]] = ...) -> None: ...

class LoopId(_message.Message):
    __slots__ = ("barrier_count", "loop_index")
    BARRIER_COUNT_FIELD_NUMBER: _ClassVar[int]
    LOOP_INDEX_FIELD_NUMBER: _ClassVar[int]
    barrier_count: int
    loop_index: int
    def __init__(self, barrier_count: _Optional[int] = ..., loop_index: _Optional[int] = ...) -> None: ...

class EpochPosition(_message.Message):
    __slots__ = ("call_id", "epoch", "epoch_count", "loop_id", "has_exited")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    EPOCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    HAS_EXITED_FIELD_NUMBER: _ClassVar[int]
    call_id: LoopId
    epoch: int
    epoch_count: int
    loop_id: LoopId
    has_exited: bool
    def __init__(self, call_id: _Optional[_Union[LoopId, _Mapping]] = ..., epoch: _Optional[int] = ..., epoch_count: _Optional[int] = ..., loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., has_exited: bool = ...) -> None: ...

class DataPosition(_message.Message):
    __slots__ = ("loop_id", "worker_count", "loader_state")
    LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    LOADER_STATE_FIELD_NUMBER: _ClassVar[int]
    loop_id: LoopId
    worker_count: int
    loader_state: str
    def __init__(self, loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., worker_count: _Optional[int] = ..., loader_state: _Optional[str] = ...) -> None: ...

class BatchPushCounts(_message.Message):
    __slots__ = ("current_count", "min_count", "max_count")
    CURRENT_COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    MAX_COUNT_FIELD_NUMBER: _ClassVar[int]
    current_count: int
    min_count: int
    max_count: int
    def __init__(self, current_count: _Optional[int] = ..., min_count: _Optional[int] = ..., max_count: _Optional[int] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("session", "tracked_state", "timings", "metrics", "peak_memory_bytes", "core_count", "has_progressed")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CORE_COUNT_FIELD_NUMBER: _ClassVar[int]
    HAS_PROGRESSED_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    tracked_state: TrackedState
    timings: StepTimings
    metrics: _containers.RepeatedCompositeFieldContainer[UserMetrics]
    peak_memory_bytes: int
    core_count: int
    has_progressed: bool
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., tracked_state: _Optional[_Union[TrackedState, _Mapping]] = ..., timings: _Optional[_Union[StepTimings, _Mapping]] = ..., metrics: _Optional[_Iterable[_Union[UserMetrics, _Mapping]]] = ..., peak_memory_bytes: _Optional[int] = ..., core_count: _Optional[int] = ..., has_progressed: bool = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("worker_count", "should_drain", "force_state_report", "has_checkpoint", "idle_seconds")
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    SHOULD_DRAIN_FIELD_NUMBER: _ClassVar[int]
    FORCE_STATE_REPORT_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    worker_count: int
    should_drain: bool
    force_state_report: bool
    has_checkpoint: bool
    idle_seconds: float
    def __init__(self, worker_count: _Optional[int] = ..., should_drain: bool = ..., force_state_report: bool = ..., has_checkpoint: bool = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class StepTimings(_message.Message):
    __slots__ = ("step_count", "sample_count", "phase_seconds", "cpu_seconds", "transferred_bytes", "batch_size", "accumulation_steps")
    STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    PHASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    step_count: int
    sample_count: float
    phase_seconds: PhaseSeconds
    cpu_seconds: float
    transferred_bytes: int
    batch_size: int
    accumulation_steps: int
    def __init__(self, step_count: _Optional[int] = ..., sample_count: _Optional[float] = ..., phase_seconds: _Optional[_Union[PhaseSeconds, _Mapping]] = ..., cpu_seconds: _Optional[float] = ..., transferred_bytes: _Optional[int] = ..., batch_size: _Optional[int] = ..., accumulation_steps: _Optional[int] = ...) -> None: ...

class PhaseSeconds(_message.Message):
    __slots__ = ("data", "compute", "transfer", "wait")
    DATA_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    data: float
    compute: float
    transfer: float
    wait: float
    def __init__(self, data: _Optional[float] = ..., compute: _Optional[float] = ..., transfer: _Optional[float] = ..., wait: _Optional[float] = ...) -> None: ...

class UserMetrics(_message.Message):
    __slots__ = ("global_step", "values")
    class Metric(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: float
        def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    global_step: int
    values: _containers.RepeatedCompositeFieldContainer[UserMetrics.Metric]
    def __init__(self, global_step: _Optional[int] = ..., values: _Optional[_Iterable[_Union[UserMetrics.Metric, _Mapping]]] = ...) -> None: ...

class DeclareTableRequest(_message.Message):
    __slots__ = ("session", "spec", "is_before_training", "has_initialized", "has_initial_rows")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    IS_BEFORE_TRAINING_FIELD_NUMBER: _ClassVar[int]
    HAS_INITIALIZED_FIELD_NUMBER: _ClassVar[int]
    HAS_INITIAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    spec: TableSpec
    is_before_training: bool
    has_initialized: bool
    has_initial_rows: bool
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., is_before_training: bool = ..., has_initialized: bool = ..., has_initial_rows: bool = ...) -> None: ...

class CommitRowWriteRequest(_message.Message):
    __slots__ = ("session", "write_number", "is_staged", "next_loop_id", "table_name", "kind", "id_digest", "may_be_repeated", "content_digest")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WRITE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    IS_STAGED_FIELD_NUMBER: _ClassVar[int]
    NEXT_LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ID_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_REPEATED_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    write_number: int
    is_staged: bool
    next_loop_id: LoopId
    table_name: str
    kind: RowWriteKind
    id_digest: int
    may_be_repeated: bool
    content_digest: int
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., write_number: _Optional[int] = ..., is_staged: bool = ..., next_loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., table_name: _Optional[str] = ..., kind: _Optional[_Union[RowWriteKind, str]] = ..., id_digest: _Optional[int] = ..., may_be_repeated: bool = ..., content_digest: _Optional[int] = ...) -> None: ...

class CommitRowWriteResponse(_message.Message):
    __slots__ = ("verdict",)
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    verdict: str
    def __init__(self, verdict: _Optional[str] = ...) -> None: ...

class DeclareTableResponse(_message.Message):
    __slots__ = ("table_id", "slices", "must_initialize", "is_new", "warm_start_notes")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    MUST_INITIALIZE_FIELD_NUMBER: _ClassVar[int]
    IS_NEW_FIELD_NUMBER: _ClassVar[int]
    WARM_START_NOTES_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    slices: _containers.RepeatedCompositeFieldContainer[DenseSlice]
    must_initialize: bool
    is_new: bool
    warm_start_notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table_id: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[DenseSlice, _Mapping]]] = ..., must_initialize: bool = ..., is_new: bool = ..., warm_start_notes: _Optional[_Iterable[str]] = ...) -> None: ...

class SyncPointWait(_message.Message):
    __slots__ = ("sync_point", "loop_id", "collective_call", "loop_spec", "batch_size", "batch_size_limits", "is_source_loop", "epoch", "has_unpushed_batches")
    SYNC_POINT_FIELD_NUMBER: _ClassVar[int]
    LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_CALL_FIELD_NUMBER: _ClassVar[int]
    LOOP_SPEC_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_LIMITS_FIELD_NUMBER: _ClassVar[int]
    IS_SOURCE_LOOP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    HAS_UNPUSHED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    sync_point: SyncPoint
    loop_id: LoopId
    collective_call: CollectiveCall
    loop_spec: LoopSpec
    batch_size: int
    batch_size_limits: BatchSizeLimits
    is_source_loop: bool
    epoch: EpochPosition
    has_unpushed_batches: bool
    def __init__(self, sync_point: _Optional[_Union[SyncPoint, str]] = ..., loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., collective_call: _Optional[_Union[CollectiveCall, _Mapping]] = ..., loop_spec: _Optional[_Union[LoopSpec, _Mapping]] = ..., batch_size: _Optional[int] = ..., batch_size_limits: _Optional[_Union[BatchSizeLimits, _Mapping]] = ..., is_source_loop: bool = ..., epoch: _Optional[_Union[EpochPosition, _Mapping]] = ..., has_unpushed_batches: bool = ...) -> None: ...

class WaitAtSyncPointRequest(_message.Message):
    __slots__ = ("session", "wait", "tracked_state", "has_pushed_outside_loop", "loop_start_state", "loader_state", "allows_repeats")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    HAS_PUSHED_OUTSIDE_LOOP_FIELD_NUMBER: _ClassVar[int]
    LOOP_START_STATE_FIELD_NUMBER: _ClassVar[int]
    LOADER_STATE_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_REPEATS_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    wait: SyncPointWait
    tracked_state: TrackedState
    has_pushed_outside_loop: bool
    loop_start_state: LoopStartState
    loader_state: str
    allows_repeats: bool
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., wait: _Optional[_Union[SyncPointWait, _Mapping]] = ..., tracked_state: _Optional[_Union[TrackedState, _Mapping]] = ..., has_pushed_outside_loop: bool = ..., loop_start_state: _Optional[_Union[LoopStartState, _Mapping]] = ..., loader_state: _Optional[str] = ..., allows_repeats: bool = ...) -> None: ...

class WaitAtSyncPointResponse(_message.Message):
    __slots__ = ("has_batches", "is_active", "worker_count", "global_step", "worker_step", "has_caught_up", "tracked_state", "loop_start_state", "collective_result", "is_behind_job", "required_global_step", "epoch", "must_complete_batches")
    HAS_BATCHES_FIELD_NUMBER: _ClassVar[int]
    IS_ACTIVE_FIELD_NUMBER: _ClassVar[int]
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    HAS_CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    LOOP_START_STATE_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_RESULT_FIELD_NUMBER: _ClassVar[int]
    IS_BEHIND_JOB_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    MUST_COMPLETE_BATCHES_FIELD_NUMBER: _ClassVar[int]
    has_batches: bool
    is_active: bool
    worker_count: int
    global_step: int
    worker_step: int
    has_caught_up: bool
    tracked_state: str
    loop_start_state: LoopStartState
    collective_result: CollectiveResult
    is_behind_job: bool
    required_global_step: int
    epoch: EpochPosition
    must_complete_batches: bool
    def __init__(self, has_batches: bool = ..., is_active: bool = ..., worker_count: _Optional[int] = ..., global_step: _Optional[int] = ..., worker_step: _Optional[int] = ..., has_caught_up: bool = ..., tracked_state: _Optional[str] = ..., loop_start_state: _Optional[_Union[LoopStartState, _Mapping]] = ..., collective_result: _Optional[_Union[CollectiveResult, _Mapping]] = ..., is_behind_job: bool = ..., required_global_step: _Optional[int] = ..., epoch: _Optional[_Union[EpochPosition, _Mapping]] = ..., must_complete_batches: bool = ...) -> None: ...

class CollectiveId(_message.Message):
    __slots__ = ("position", "is_outside_loop", "call_index")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    IS_OUTSIDE_LOOP_FIELD_NUMBER: _ClassVar[int]
    CALL_INDEX_FIELD_NUMBER: _ClassVar[int]
    position: _containers.RepeatedScalarFieldContainer[int]
    is_outside_loop: bool
    call_index: int
    def __init__(self, position: _Optional[_Iterable[int]] = ..., is_outside_loop: bool = ..., call_index: _Optional[int] = ...) -> None: ...

class CollectiveCall(_message.Message):
    __slots__ = ("collective_id", "call_id", "operation", "payload", "may_be_replay")
    COLLECTIVE_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_REPLAY_FIELD_NUMBER: _ClassVar[int]
    collective_id: CollectiveId
    call_id: int
    operation: str
    payload: bytes
    may_be_replay: bool
    def __init__(self, collective_id: _Optional[_Union[CollectiveId, _Mapping]] = ..., call_id: _Optional[int] = ..., operation: _Optional[str] = ..., payload: _Optional[bytes] = ..., may_be_replay: bool = ...) -> None: ...

class CollectiveResult(_message.Message):
    __slots__ = ("collective_id", "operation", "call_id_per_rank", "payloads", "absent_ranks", "error")
    class CallIdPerRankEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    COLLECTIVE_ID_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_PER_RANK_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_RANKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    collective_id: CollectiveId
    operation: str
    call_id_per_rank: _containers.ScalarMap[int, int]
    payloads: _containers.RepeatedScalarFieldContainer[bytes]
    absent_ranks: _containers.RepeatedScalarFieldContainer[int]
    error: str
    def __init__(self, collective_id: _Optional[_Union[CollectiveId, _Mapping]] = ..., operation: _Optional[str] = ..., call_id_per_rank: _Optional[_Mapping[int, int]] = ..., payloads: _Optional[_Iterable[bytes]] = ..., absent_ranks: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ...) -> None: ...

class RestoreCollectiveResultsRequest(_message.Message):
    __slots__ = ("session", "results")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    results: _containers.RepeatedCompositeFieldContainer[CollectiveResult]
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., results: _Optional[_Iterable[_Union[CollectiveResult, _Mapping]]] = ...) -> None: ...

class LoopSpec(_message.Message):
    __slots__ = ("sample_count", "epoch_count", "shuffle", "seed")
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    sample_count: int
    epoch_count: int
    shuffle: bool
    seed: int
    def __init__(self, sample_count: _Optional[int] = ..., epoch_count: _Optional[int] = ..., shuffle: bool = ..., seed: _Optional[int] = ...) -> None: ...

class BatchSizeLimits(_message.Message):
    __slots__ = ("min_step_samples", "max_step_samples", "max_atomic_batch_size", "min_accumulation_steps")
    MIN_STEP_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MAX_ATOMIC_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    min_step_samples: int
    max_step_samples: int
    max_atomic_batch_size: int
    min_accumulation_steps: int
    def __init__(self, min_step_samples: _Optional[int] = ..., max_step_samples: _Optional[int] = ..., max_atomic_batch_size: _Optional[int] = ..., min_accumulation_steps: _Optional[int] = ...) -> None: ...

class LoopStartState(_message.Message):
    __slots__ = ("tracked_state", "worker_step")
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    WORKER_STEP_FIELD_NUMBER: _ClassVar[int]
    tracked_state: str
    worker_step: int
    def __init__(self, tracked_state: _Optional[str] = ..., worker_step: _Optional[int] = ...) -> None: ...

class LeaseBatchesRequest(_message.Message):
    __slots__ = ("session", "batch_count")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    BATCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    batch_count: int
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., batch_count: _Optional[int] = ...) -> None: ...

class LeaseBatchesResponse(_message.Message):
    __slots__ = ("sample_ranges", "batch_plans", "reference_sample_count", "gradient_noise", "is_only_worker")
    SAMPLE_RANGES_FIELD_NUMBER: _ClassVar[int]
    BATCH_PLANS_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NOISE_FIELD_NUMBER: _ClassVar[int]
    IS_ONLY_WORKER_FIELD_NUMBER: _ClassVar[int]
    sample_ranges: _containers.RepeatedScalarFieldContainer[int]
    batch_plans: _containers.RepeatedCompositeFieldContainer[BatchPlan]
    reference_sample_count: int
    gradient_noise: GradientNoise
    is_only_worker: bool
    def __init__(self, sample_ranges: _Optional[_Iterable[int]] = ..., batch_plans: _Optional[_Iterable[_Union[BatchPlan, _Mapping]]] = ..., reference_sample_count: _Optional[int] = ..., gradient_noise: _Optional[_Union[GradientNoise, _Mapping]] = ..., is_only_worker: bool = ...) -> None: ...

class BatchPlan(_message.Message):
    __slots__ = ("batch_size", "accumulation_steps", "relative_sample_count")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    accumulation_steps: int
    relative_sample_count: float
    def __init__(self, batch_size: _Optional[int] = ..., accumulation_steps: _Optional[int] = ..., relative_sample_count: _Optional[float] = ...) -> None: ...

class SourceSpec(_message.Message):
    __slots__ = ("entries", "phase", "epoch", "repetition", "pass_count", "shuffle", "seed", "follow")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REPETITION_FIELD_NUMBER: _ClassVar[int]
    PASS_COUNT_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    entries: bytes
    phase: int
    epoch: int
    repetition: int
    pass_count: int
    shuffle: bool
    seed: int
    follow: bool
    def __init__(self, entries: _Optional[bytes] = ..., phase: _Optional[int] = ..., epoch: _Optional[int] = ..., repetition: _Optional[int] = ..., pass_count: _Optional[int] = ..., shuffle: bool = ..., seed: _Optional[int] = ..., follow: bool = ...) -> None: ...

class DeclareSourceRequest(_message.Message):
    __slots__ = ("session", "loop_id", "spec")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    loop_id: LoopId
    spec: SourceSpec
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., spec: _Optional[_Union[SourceSpec, _Mapping]] = ...) -> None: ...

class DeclareSourceResponse(_message.Message):
    __slots__ = ("changed_entry_ids",)
    CHANGED_ENTRY_IDS_FIELD_NUMBER: _ClassVar[int]
    changed_entry_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, changed_entry_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LeaseSplitsRequest(_message.Message):
    __slots__ = ("session", "action", "empty_ranges", "returned_ranges", "new_entries")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LEASE: _ClassVar[LeaseSplitsRequest.Action]
        POLL: _ClassVar[LeaseSplitsRequest.Action]
        RETURN: _ClassVar[LeaseSplitsRequest.Action]
        IDLE: _ClassVar[LeaseSplitsRequest.Action]
    LEASE: LeaseSplitsRequest.Action
    POLL: LeaseSplitsRequest.Action
    RETURN: LeaseSplitsRequest.Action
    IDLE: LeaseSplitsRequest.Action
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    EMPTY_RANGES_FIELD_NUMBER: _ClassVar[int]
    RETURNED_RANGES_FIELD_NUMBER: _ClassVar[int]
    NEW_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    action: LeaseSplitsRequest.Action
    empty_ranges: _containers.RepeatedScalarFieldContainer[int]
    returned_ranges: _containers.RepeatedScalarFieldContainer[int]
    new_entries: bytes
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., action: _Optional[_Union[LeaseSplitsRequest.Action, str]] = ..., empty_ranges: _Optional[_Iterable[int]] = ..., returned_ranges: _Optional[_Iterable[int]] = ..., new_entries: _Optional[bytes] = ...) -> None: ...

class LeaseSplitsResponse(_message.Message):
    __slots__ = ("lease", "has_work", "should_return", "changed_entry_ids")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HAS_WORK_FIELD_NUMBER: _ClassVar[int]
    SHOULD_RETURN_FIELD_NUMBER: _ClassVar[int]
    CHANGED_ENTRY_IDS_FIELD_NUMBER: _ClassVar[int]
    lease: SplitLease
    has_work: bool
    should_return: bool
    changed_entry_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[_Union[SplitLease, _Mapping]] = ..., has_work: bool = ..., should_return: bool = ..., changed_entry_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SplitLease(_message.Message):
    __slots__ = ("entries", "items", "queued_weight", "share_weight")
    class Item(_message.Message):
        __slots__ = ("entry_index", "pass_index", "order_seed", "offset_ranges")
        ENTRY_INDEX_FIELD_NUMBER: _ClassVar[int]
        PASS_INDEX_FIELD_NUMBER: _ClassVar[int]
        ORDER_SEED_FIELD_NUMBER: _ClassVar[int]
        OFFSET_RANGES_FIELD_NUMBER: _ClassVar[int]
        entry_index: int
        pass_index: int
        order_seed: int
        offset_ranges: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, entry_index: _Optional[int] = ..., pass_index: _Optional[int] = ..., order_seed: _Optional[int] = ..., offset_ranges: _Optional[_Iterable[int]] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SHARE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    entries: bytes
    items: _containers.RepeatedCompositeFieldContainer[SplitLease.Item]
    queued_weight: float
    share_weight: float
    def __init__(self, entries: _Optional[bytes] = ..., items: _Optional[_Iterable[_Union[SplitLease.Item, _Mapping]]] = ..., queued_weight: _Optional[float] = ..., share_weight: _Optional[float] = ...) -> None: ...

class EvaluationPlan(_message.Message):
    __slots__ = ("plan_id", "entries", "rounds")
    class Round(_message.Message):
        __slots__ = ("lost_worker_ids", "reader_worker_ids")
        LOST_WORKER_IDS_FIELD_NUMBER: _ClassVar[int]
        READER_WORKER_IDS_FIELD_NUMBER: _ClassVar[int]
        lost_worker_ids: _containers.RepeatedScalarFieldContainer[int]
        reader_worker_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, lost_worker_ids: _Optional[_Iterable[int]] = ..., reader_worker_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    plan_id: int
    entries: bytes
    rounds: _containers.RepeatedCompositeFieldContainer[EvaluationPlan.Round]
    def __init__(self, plan_id: _Optional[int] = ..., entries: _Optional[bytes] = ..., rounds: _Optional[_Iterable[_Union[EvaluationPlan.Round, _Mapping]]] = ...) -> None: ...

class DeclareEvaluationRequest(_message.Message):
    __slots__ = ("session", "loop_id", "source_digest", "call_index", "worker_id", "plan", "previous_plan_id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CALL_INDEX_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    loop_id: LoopId
    source_digest: int
    call_index: int
    worker_id: int
    plan: EvaluationPlan
    previous_plan_id: int
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., source_digest: _Optional[int] = ..., call_index: _Optional[int] = ..., worker_id: _Optional[int] = ..., plan: _Optional[_Union[EvaluationPlan, _Mapping]] = ..., previous_plan_id: _Optional[int] = ...) -> None: ...

class GetEvaluationPlanRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("session", "is_finished", "final_heartbeat")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    IS_FINISHED_FIELD_NUMBER: _ClassVar[int]
    FINAL_HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    is_finished: bool
    final_heartbeat: HeartbeatRequest
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., is_finished: bool = ..., final_heartbeat: _Optional[_Union[HeartbeatRequest, _Mapping]] = ...) -> None: ...

class SaveCheckpointRequest(_message.Message):
    __slots__ = ("session", "tracked_state", "tag", "next_loop_id", "is_replay")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TRACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    NEXT_LOOP_ID_FIELD_NUMBER: _ClassVar[int]
    IS_REPLAY_FIELD_NUMBER: _ClassVar[int]
    session: SessionId
    tracked_state: TrackedState
    tag: str
    next_loop_id: LoopId
    is_replay: bool
    def __init__(self, session: _Optional[_Union[SessionId, _Mapping]] = ..., tracked_state: _Optional[_Union[TrackedState, _Mapping]] = ..., tag: _Optional[str] = ..., next_loop_id: _Optional[_Union[LoopId, _Mapping]] = ..., is_replay: bool = ...) -> None: ...

class SaveCheckpointResponse(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class PollRequest(_message.Message):
    __slots__ = ("absent_ranks", "draining_ranks")
    ABSENT_RANKS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_RANKS_FIELD_NUMBER: _ClassVar[int]
    absent_ranks: _containers.RepeatedScalarFieldContainer[int]
    draining_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, absent_ranks: _Optional[_Iterable[int]] = ..., draining_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class PollResponse(_message.Message):
    __slots__ = ("status", "steps", "timings", "metrics", "events")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    status: JobStatus
    steps: _containers.RepeatedCompositeFieldContainer[StepRecord]
    timings: _containers.RepeatedCompositeFieldContainer[TimingRecord]
    metrics: _containers.RepeatedCompositeFieldContainer[MetricsRecord]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, status: _Optional[_Union[JobStatus, _Mapping]] = ..., steps: _Optional[_Iterable[_Union[StepRecord, _Mapping]]] = ..., timings: _Optional[_Iterable[_Union[TimingRecord, _Mapping]]] = ..., metrics: _Optional[_Iterable[_Union[MetricsRecord, _Mapping]]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("state", "failure_reason", "strategy_document", "generation", "first_step", "global_step", "sample_count", "loss", "mode", "accumulation_steps", "batch_size", "noise_scale", "core_count", "total_sample_count", "completed_sample_count", "latest_checkpoint", "servers", "workers", "fraction_done")
    class Checkpoint(_message.Message):
        __slots__ = ("name", "global_step", "timestamp")
        NAME_FIELD_NUMBER: _ClassVar[int]
        GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
        TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
        name: str
        global_step: int
        timestamp: float
        def __init__(self, name: _Optional[str] = ..., global_step: _Optional[int] = ..., timestamp: _Optional[float] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_REASON_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    NOISE_SCALE_FIELD_NUMBER: _ClassVar[int]
    CORE_COUNT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    LATEST_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    FRACTION_DONE_FIELD_NUMBER: _ClassVar[int]
    state: str
    failure_reason: str
    strategy_document: str
    generation: int
    first_step: int
    global_step: int
    sample_count: float
    loss: float
    mode: str
    accumulation_steps: int
    batch_size: int
    noise_scale: float
    core_count: int
    total_sample_count: int
    completed_sample_count: int
    latest_checkpoint: JobStatus.Checkpoint
    servers: _containers.RepeatedCompositeFieldContainer[ServerStats]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    fraction_done: float
    def __init__(self, state: _Optional[str] = ..., failure_reason: _Optional[str] = ..., strategy_document: _Optional[str] = ..., generation: _Optional[int] = ..., first_step: _Optional[int] = ..., global_step: _Optional[int] = ..., sample_count: _Optional[float] = ..., loss: _Optional[float] = ..., mode: _Optional[str] = ..., accumulation_steps: _Optional[int] = ..., batch_size: _Optional[int] = ..., noise_scale: _Optional[float] = ..., core_count: _Optional[int] = ..., total_sample_count: _Optional[int] = ..., completed_sample_count: _Optional[int] = ..., latest_checkpoint: _Optional[_Union[JobStatus.Checkpoint, _Mapping]] = ..., servers: _Optional[_Iterable[_Union[ServerStats, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., fraction_done: _Optional[float] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("rank", "pid", "host", "state", "waiting_at", "awaited_ranks", "step_count", "sample_count", "peak_memory_bytes", "phase_seconds")
    RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WAITING_AT_FIELD_NUMBER: _ClassVar[int]
    AWAITED_RANKS_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PHASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    pid: int
    host: str
    state: str
    waiting_at: str
    awaited_ranks: _containers.RepeatedScalarFieldContainer[int]
    step_count: int
    sample_count: float
    peak_memory_bytes: int
    phase_seconds: PhaseSeconds
    def __init__(self, rank: _Optional[int] = ..., pid: _Optional[int] = ..., host: _Optional[str] = ..., state: _Optional[str] = ..., waiting_at: _Optional[str] = ..., awaited_ranks: _Optional[_Iterable[int]] = ..., step_count: _Optional[int] = ..., sample_count: _Optional[float] = ..., peak_memory_bytes: _Optional[int] = ..., phase_seconds: _Optional[_Union[PhaseSeconds, _Mapping]] = ...) -> None: ...

class StepRecord(_message.Message):
    __slots__ = ("global_step", "loss", "sample_count", "timestamp", "staleness")
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    global_step: int
    loss: float
    sample_count: float
    timestamp: float
    staleness: int
    def __init__(self, global_step: _Optional[int] = ..., loss: _Optional[float] = ..., sample_count: _Optional[float] = ..., timestamp: _Optional[float] = ..., staleness: _Optional[int] = ...) -> None: ...

class TimingRecord(_message.Message):
    __slots__ = ("timings", "timestamp", "rank", "worker_count", "server_count", "host_count", "gradient_noise")
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORKER_COUNT_FIELD_NUMBER: _ClassVar[int]
    SERVER_COUNT_FIELD_NUMBER: _ClassVar[int]
    HOST_COUNT_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NOISE_FIELD_NUMBER: _ClassVar[int]
    timings: StepTimings
    timestamp: float
    rank: int
    worker_count: int
    server_count: int
    host_count: int
    gradient_noise: GradientNoise
    def __init__(self, timings: _Optional[_Union[StepTimings, _Mapping]] = ..., timestamp: _Optional[float] = ..., rank: _Optional[int] = ..., worker_count: _Optional[int] = ..., server_count: _Optional[int] = ..., host_count: _Optional[int] = ..., gradient_noise: _Optional[_Union[GradientNoise, _Mapping]] = ...) -> None: ...

class MetricsRecord(_message.Message):
    __slots__ = ("metrics", "timestamp", "rank")
    METRICS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    metrics: UserMetrics
    timestamp: float
    rank: int
    def __init__(self, metrics: _Optional[_Union[UserMetrics, _Mapping]] = ..., timestamp: _Optional[float] = ..., rank: _Optional[int] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("timestamp", "kind", "message", "server_index")
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SERVER_INDEX_FIELD_NUMBER: _ClassVar[int]
    timestamp: float
    kind: str
    message: str
    server_index: int
    def __init__(self, timestamp: _Optional[float] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., server_index: _Optional[int] = ...) -> None: ...

class StorageRequest(_message.Message):
    __slots__ = ("operation", "path", "target_path", "offset", "size_bytes", "data", "is_final")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LIST: _ClassVar[StorageRequest.Operation]
        STAT: _ClassVar[StorageRequest.Operation]
        READ: _ClassVar[StorageRequest.Operation]
        WRITE: _ClassVar[StorageRequest.Operation]
        RENAME: _ClassVar[StorageRequest.Operation]
        REMOVE_FILE: _ClassVar[StorageRequest.Operation]
        CREATE_DIRECTORY: _ClassVar[StorageRequest.Operation]
        REMOVE_DIRECTORY: _ClassVar[StorageRequest.Operation]
    LIST: StorageRequest.Operation
    STAT: StorageRequest.Operation
    READ: StorageRequest.Operation
    WRITE: StorageRequest.Operation
    RENAME: StorageRequest.Operation
    REMOVE_FILE: StorageRequest.Operation
    CREATE_DIRECTORY: StorageRequest.Operation
    REMOVE_DIRECTORY: StorageRequest.Operation
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TARGET_PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    operation: StorageRequest.Operation
    path: bytes
    target_path: bytes
    offset: int
    size_bytes: int
    data: bytes
    is_final: bool
    def __init__(self, operation: _Optional[_Union[StorageRequest.Operation, str]] = ..., path: _Optional[bytes] = ..., target_path: _Optional[bytes] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ..., data: _Optional[bytes] = ..., is_final: bool = ...) -> None: ...

class StorageResponse(_message.Message):
    __slots__ = ("error_number", "entries", "data")
    class Entry(_message.Message):
        __slots__ = ("path", "size_bytes", "is_directory", "is_link")
        PATH_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        IS_DIRECTORY_FIELD_NUMBER: _ClassVar[int]
        IS_LINK_FIELD_NUMBER: _ClassVar[int]
        path: bytes
        size_bytes: int
        is_directory: bool
        is_link: bool
        def __init__(self, path: _Optional[bytes] = ..., size_bytes: _Optional[int] = ..., is_directory: bool = ..., is_link: bool = ...) -> None: ...
    ERROR_NUMBER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    error_number: int
    entries: _containers.RepeatedCompositeFieldContainer[StorageResponse.Entry]
    data: bytes
    def __init__(self, error_number: _Optional[int] = ..., entries: _Optional[_Iterable[_Union[StorageResponse.Entry, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class StopJobRequest(_message.Message):
    __slots__ = ("save_checkpoint",)
    SAVE_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    save_checkpoint: bool
    def __init__(self, save_checkpoint: bool = ...) -> None: ...

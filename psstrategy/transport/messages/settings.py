"""A strategy's effective settings."""

from psstrategy.strategy import Mode, Settings
from psstrategy.transport.generated import psstrategy_pb2 as pb


def encode_settings(settings: Settings) -> pb.Settings:
    return pb.Settings(
        mode=settings.mode.value,
        max_staleness=settings.max_staleness,
        geo_steps=settings.geo_steps,
        slice_var_up=settings.slice_var_up,
        split_method=settings.split_method,
        min_block_size=settings.min_block_size,
        enable_dc_asgd=settings.enable_dc_asgd,
        print_log=settings.print_log,
        wait_port=settings.wait_port,
        memory_optimize=settings.memory_optimize,
        fuse_small_tensors=settings.fuse_small_tensors,
        wire_dtype=settings.wire_dtype,
        merge_count=settings.merge_count,
        queue_size=settings.queue_size,
        independent_recv=settings.refreshes_in_background,
        sends_before_recv=settings.sends_per_refresh,
        send_thread_count=settings.send_thread_count,
        send_wait_times=settings.send_wait_times,
        sum_merged_gradients=settings.sum_merged_gradients,
        rpc_timeout_seconds=settings.rpc_timeout_seconds,
        rpc_retry_count=settings.rpc_retry_count,
        push_thread_count=settings.push_thread_count,
        dense_read_thread_count=settings.dense_read_thread_count,
        lookup_thread_count=settings.lookup_thread_count,
        server_memory_limit_bytes=settings.server_memory_limit_bytes,
    )


def decode_settings(message: pb.Settings) -> Settings:
    return Settings(
        mode=Mode(message.mode),
        max_staleness=message.max_staleness if message.HasField("max_staleness") else None,
        geo_steps=message.geo_steps,
        slice_var_up=message.slice_var_up,
        split_method=message.split_method,
        min_block_size=message.min_block_size,
        enable_dc_asgd=message.enable_dc_asgd,
        print_log=message.print_log,
        wait_port=message.wait_port,
        memory_optimize=message.memory_optimize,
        fuse_small_tensors=message.fuse_small_tensors,
        wire_dtype=message.wire_dtype,
        merge_count=message.merge_count,
        queue_size=message.queue_size,
        refreshes_in_background=message.independent_recv,
        sends_per_refresh=message.sends_before_recv,
        send_thread_count=message.send_thread_count,
        send_wait_times=message.send_wait_times,
        sum_merged_gradients=message.sum_merged_gradients,
        rpc_timeout_seconds=message.rpc_timeout_seconds,
        rpc_retry_count=message.rpc_retry_count,
        push_thread_count=message.push_thread_count,
        dense_read_thread_count=message.dense_read_thread_count,
        lookup_thread_count=message.lookup_thread_count,
        server_memory_limit_bytes=message.server_memory_limit_bytes
        if message.HasField("server_memory_limit_bytes")
        else None,
    )

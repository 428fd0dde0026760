"""The optimizers' arithmetic, shared by dense slices and sparse rows."""

import math

from psstrategy.kernels import optimizer_layout as layout
from psstrategy.kernels.intrinsics import LANE_COUNT, float32_pointer, int64_pointer, to_float32
from psstrategy.kernels.signatures import (
    Float64Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    inline,
    kernel,
)
from psstrategy.kernels.simd import (
    broadcast,
    load_vector,
    maximum,
    minimum,
    sqrt,
    store_vector,
    sum_lanes,
)

# Indices of the coefficients. The meaning of the last four depends on the rule.
STEP_SIZE, GRADIENT_SCALE, L2_DECAY, DECOUPLED_DECAY_FACTOR, DENOMINATOR_OFFSET = range(5)
MOMENTUM, ONE_MINUS_DAMPENING, STEP_GRADIENT_FACTOR, STEP_BUFFER_FACTOR = 5, 6, 7, 8
ONE_MINUS_BETA1, BETA2, ONE_MINUS_BETA2, DENOMINATOR_SCALE = 5, 6, 7, 8
L1_THRESHOLD = 5

# With eps=0, the update of a value whose gradient has always been 0 would be 0 / 0.
MIN_EPS = 1e-30


@kernel
def compute_coefficients(
    rules: Int64Array,
    update_count_addresses: Int64Array,
    hyperparameters: Float64Array,
    out: MutableFloat32Array,
    is_sparse: Int64,
) -> None:
    """Increment each table's update count, and write its coefficients for that update to `out`."""
    for i in range(len(rules)):
        rule, update_counter = rules[i], int64_pointer(update_count_addresses[i])
        update_count = update_counter[0] + 1
        update_counter[0] = update_count
        in_offset, out_offset = i * layout.HYPERPARAMETER_COUNT, i * layout.COEFFICIENT_COUNT
        lr = hyperparameters[in_offset + layout.LR]
        weight_decay = hyperparameters[in_offset + layout.WEIGHT_DECAY]
        is_decoupled = hyperparameters[in_offset + layout.DECOUPLED_WEIGHT_DECAY]
        step_size, eps = lr, hyperparameters[in_offset + layout.EPS]
        if rule == layout.RULE_MOMENTUM:
            momentum = hyperparameters[in_offset + layout.SGD_MOMENTUM]
            dampening = hyperparameters[in_offset + layout.SGD_DAMPENING]
            is_nesterov = hyperparameters[in_offset + layout.SGD_NESTEROV]
            out[out_offset + MOMENTUM] = momentum
            # PyTorch initializes the buffer to the first gradient, without dampening.
            out[out_offset + ONE_MINUS_DAMPENING] = 1.0 - dampening if update_count > 1 else 1.0
            out[out_offset + STEP_GRADIENT_FACTOR] = is_nesterov
            out[out_offset + STEP_BUFFER_FACTOR] = momentum if is_nesterov else 1.0
        elif rule == layout.RULE_FTRL:
            out[out_offset + L1_THRESHOLD] = lr * hyperparameters[in_offset + layout.FTRL_L1]
            l2 = hyperparameters[in_offset + layout.FTRL_L2]
            eps = hyperparameters[in_offset + layout.FTRL_BETA] + lr * l2
        elif rule >= layout.RULE_ADAM:
            beta1 = hyperparameters[in_offset + layout.ADAM_BETA1]
            beta2 = hyperparameters[in_offset + layout.ADAM_BETA2]
            step_size = lr / (1.0 - math.pow(beta1, update_count + 0.0))
            bias_correction2_sqrt = math.sqrt(1.0 - math.pow(beta2, update_count + 0.0))
            if is_sparse:
                step_size = step_size * bias_correction2_sqrt
            out[out_offset + ONE_MINUS_BETA1] = 1.0 - beta1
            out[out_offset + BETA2] = beta2
            out[out_offset + ONE_MINUS_BETA2] = 1.0 - beta2
            out[out_offset + DENOMINATOR_SCALE] = 1.0 if is_sparse else 1.0 / bias_correction2_sqrt
        elif rule != layout.RULE_SGD:
            lr_decay = hyperparameters[in_offset + layout.ADAGRAD_LR_DECAY]
            step_size = lr / (1.0 + (update_count - 1) * lr_decay)
        out[out_offset + STEP_SIZE] = step_size
        out[out_offset + GRADIENT_SCALE] = 1.0 - 2.0 * hyperparameters[in_offset + layout.MAXIMIZE]
        out[out_offset + L2_DECAY] = weight_decay * (1.0 - is_decoupled)
        out[out_offset + DECOUPLED_DECAY_FACTOR] = 1.0 - lr * weight_decay * is_decoupled
        out[out_offset + DENOMINATOR_OFFSET] = eps if eps > MIN_EPS else MIN_EPS


@inline
def apply_update_rule(
    rule: int,
    coefficients_address: int,
    values_address: int,
    state_stride_bytes: int,
    gradient_address: int,
    size: int,
    out_address: int,
) -> None:
    """Update `size` floats at `values_address`, and copy them to `out_address` unless that is 0.

    The optimizer's state arrays follow the values at intervals of `state_stride_bytes`.
    """
    # These loads precede the loop because LLVM cannot prove that its stores do not alias them.
    coefficients = float32_pointer(coefficients_address)
    step_size, gradient_scale = coefficients[STEP_SIZE], coefficients[GRADIENT_SCALE]
    l2_decay, decay_factor = coefficients[L2_DECAY], coefficients[DECOUPLED_DECAY_FACTOR]
    eps = coefficients[DENOMINATOR_OFFSET]
    momentum, one_minus_dampening = coefficients[MOMENTUM], coefficients[ONE_MINUS_DAMPENING]
    gradient_factor = coefficients[STEP_GRADIENT_FACTOR]
    buffer_factor = coefficients[STEP_BUFFER_FACTOR]
    one_minus_beta1, beta2 = coefficients[ONE_MINUS_BETA1], coefficients[BETA2]
    one_minus_beta2 = coefficients[ONE_MINUS_BETA2]
    denominator_scale, l1_threshold = coefficients[DENOMINATOR_SCALE], coefficients[L1_THRESHOLD]
    state0_address = values_address + state_stride_bytes
    state1_address = state0_address + state_stride_bytes
    if rule == layout.RULE_ROW_WISE_ADAGRAD:
        squares = broadcast(0.0)
        j = 0
        while j < size:
            gradient = load_vector(gradient_address, j, size) * gradient_scale
            gradient = gradient + load_vector(values_address, j, size) * l2_decay
            squares = squares + gradient * gradient
            j += LANE_COUNT
        row_accumulator = float32_pointer(state0_address)[0] + sum_lanes(squares) / to_float32(size)
        float32_pointer(state0_address)[0] = row_accumulator
        step_size = step_size / (math.sqrt(row_accumulator) + eps)
    j = 0
    while j < size:
        weight = load_vector(values_address, j, size)
        raw_gradient = load_vector(gradient_address, j, size)
        gradient = raw_gradient * gradient_scale + weight * l2_decay
        if rule == layout.RULE_ADAGRAD:
            accumulator = load_vector(state0_address, j, size) + gradient * gradient
            store_vector(state0_address, j, size, accumulator)
            weight = weight - step_size * (gradient / (sqrt(accumulator) + eps))
        elif rule == layout.RULE_ADD:
            weight = weight + raw_gradient
        elif rule == layout.RULE_MOMENTUM:
            buffer = load_vector(state0_address, j, size) * momentum
            buffer = buffer + gradient * one_minus_dampening
            store_vector(state0_address, j, size, buffer)
            weight = weight - step_size * (gradient * gradient_factor + buffer * buffer_factor)
        elif rule == layout.RULE_FTRL:
            old_accumulator = load_vector(state0_address, j, size)
            accumulator = old_accumulator + gradient * gradient
            accumulator_sqrt = sqrt(accumulator)
            linear_term = load_vector(state1_address, j, size) + (
                step_size * gradient - (accumulator_sqrt - sqrt(old_accumulator)) * weight
            )
            store_vector(state0_address, j, size, accumulator)
            store_vector(state1_address, j, size, linear_term)
            clipped_term = maximum(minimum(linear_term, l1_threshold), -l1_threshold)
            weight = (clipped_term - linear_term) / (accumulator_sqrt + eps)
        elif rule >= layout.RULE_ADAM:
            first_moment = load_vector(state0_address, j, size)
            first_moment = first_moment + (gradient - first_moment) * one_minus_beta1
            second_moment = load_vector(state1_address, j, size) * beta2
            second_moment = second_moment + one_minus_beta2 * gradient * gradient
            store_vector(state0_address, j, size, first_moment)
            store_vector(state1_address, j, size, second_moment)
            if rule == layout.RULE_AMSGRAD:
                state2_address = state1_address + state_stride_bytes
                second_moment = maximum(second_moment, load_vector(state2_address, j, size))
                store_vector(state2_address, j, size, second_moment)
            weight = weight * decay_factor - step_size * (
                first_moment / (sqrt(second_moment) * denominator_scale + eps)
            )
        else:
            weight = weight - step_size * gradient
        store_vector(values_address, j, size, weight)
        if out_address:
            store_vector(out_address, j, size, weight)
        j += LANE_COUNT

"""Update rule codes and the layout of their inputs, shared by the kernels and their callers."""

# `RULE_ADD` adds a geo delta to the values, with no optimizer.
(
    RULE_ADD,
    RULE_SGD,
    RULE_MOMENTUM,
    RULE_ADAGRAD,
    RULE_ROW_WISE_ADAGRAD,
    RULE_ADAM,
    RULE_AMSGRAD,
    RULE_FTRL,
) = range(8)

# Indices of the float64 hyperparameters that a push carries for each table. The meaning of the last
# three depends on the rule.
HYPERPARAMETER_COUNT = 8
LR, MAXIMIZE, WEIGHT_DECAY, DECOUPLED_WEIGHT_DECAY, EPS = range(5)
SGD_MOMENTUM, SGD_DAMPENING, SGD_NESTEROV = 5, 6, 7
ADAGRAD_LR_DECAY = 5
ADAM_BETA1, ADAM_BETA2 = 5, 6
FTRL_L1, FTRL_L2, FTRL_BETA = 5, 6, 7

# The number of float32 coefficients that `compute_coefficients` derives from them.
COEFFICIENT_COUNT = 9

# With `catch_up_decay`, a row ends with the table's decay clock at its last update: the exponent
# and the distance, each as a float32 and the float32 remainder.
DECAY_STAMP_WIDTH = 4

"""The memory layout of a sparse table, shared by the kernels and their callers."""

# The top `BUCKET_BITS` of an id's 64-bit hash are its bucket, and shards own ranges of buckets.
# The bits from 32 up select its index segment, and the low 32 are its tag in that segment.
BUCKET_BITS = 16
SEGMENT_COUNT = 64
# An id's scan key is its segment and its tag. Rows are iterated in ranges of these keys.
SCAN_KEY_COUNT = SEGMENT_COUNT << 32
HASH_SHIFTS = (30, 27, 31)
HASH_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # The SplitMix64 finalizer.

# The generator of initial values. Polynomial coefficients start at degree 0.
COLUMN_MULTIPLIER = 0x9E3779B9
MIXING_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
NEG_LOG2_COEFFICIENTS = (0.0, -1.420865, 0.5772507, -0.1563861)
QUANTILE_COEFFICIENTS = (1.578165, 0.5420279, 0.09414865, -0.005840589, 0.0001823306, -2.241972e-06)

# Kernels receive a table as its descriptor, an int64 array. These are indices into it.
ROW_STRIDE_BYTES = 0
ROW_HEADER_BYTES = 1
PAGE_SHIFT = 2  # log2 of the rows in a full-size page.
DIM = 3
ROW_WIDTH = 4  # The floats in a row: values, then optimizer state.
INIT_SEED = 5
ROW_COUNT = 6
MAX_USED_SLOT = 7
FREE_LIST_HEAD = 8
INITIALIZER = 9  # `INITIALIZER_FIELD_COUNT` float32 fields, two to an element.
SEGMENT_DIRECTORY = 16  # `SEGMENT_FIELD_COUNT` fields for each index segment.
SEGMENT_FIELD_COUNT = 4
# Pages double in size up to the full size. A slot's page is entry `slot.bit_length() + (slot >>
# page_shift)`, which leaves a few entries unused but needs no comparison. An entry is the page's
# address minus its first slot times the row stride.
PAGE_TABLE = SEGMENT_DIRECTORY + SEGMENT_FIELD_COUNT * SEGMENT_COUNT

# The initializer's fields. A uniform variate in (-1, 1) is scaled by the radius and shifted by the
# center, which truncates the distribution, and mapped to its normal quantile if `INIT_IS_NORMAL`.
INITIALIZER_FIELD_COUNT = 7
INIT_IS_NORMAL, INIT_OFFSET, INIT_SCALE, INIT_CENTER, INIT_RADIUS, INIT_MIN, INIT_MAX = range(7)

# A segment's fields. The free capacity is the number of inserts left before it must grow.
SEGMENT_ADDRESS, SEGMENT_CAPACITY, SEGMENT_FREE_CAPACITY = range(3)
PROBE_WINDOW = 8  # Entries compared at once. That many must be readable past a segment's end.

# A row is its id, its LRU timestamp if the table evicts, its values, and its optimizer state.
ID_OFFSET, LRU_TIMESTAMP_OFFSET = 0, 8

# The bits of a slot's flag byte.
ROW_LIVE = 1
ROW_DIRTY = 2  # Modified since the last snapshot.
ROW_IN_SNAPSHOT = 4  # Was live at the last snapshot.
ROW_PENDING_COPY = 8  # The open snapshot has not copied it yet.

"""Every constant that sets a size or a threshold, with the reason for its value."""

# A row of chunks up to this size is decoded once and held, by each thread. A larger one is read in
# parts, at the cost of decoding its chunks several times.
MAX_CHUNK_ROW_BYTES = 512 << 20
# Likewise for a column of chunks, in float64, in the Gram solver. Above it, rows spill to disk.
MAX_PANEL_BYTES = 256 << 20
# Local Zarr chunks from this size on are yielded one by one, which saves concatenating them.
# For smaller or remote ones, one call for many chunks hides their latency instead.
MIN_LARGE_CHUNK_BYTES = 256 << 10
# A sparse batch is bounded by its stored values (24 MB) and, where rows are empty, by its rows.
MAX_SPARSE_BATCH_VALUES = 1 << 21
MAX_SPARSE_BATCH_ROWS = 1 << 18
# Values per batch (32 MB in float64) while a cube is searched for cells that are always missing.
MASK_BATCH_VALUES = 1 << 22
# Values per step (1 MB) while an array is searched backwards for its last written row.
TAIL_BATCH_VALUES = 1 << 17
# Rows that are inspected for the types and widths that a schema does not specify.
TYPE_INFERENCE_ROWS = 64
# A stream's batches are buffered, up to this many values, until no column holds only nulls.
MAX_LOOKAHEAD_VALUES = 1 << 22
# By default an Arrow dataset reads whole files ahead. These limit it to a few batches.
ARROW_BATCH_ROWS = 1 << 15
ARROW_BUFFER_BYTES = 1 << 16
# HDF5 reads its metadata a few hundred bytes at a time, and each read would be a request.
REMOTE_BUFFER_BYTES = 256 << 10
# A sparse matrix that is stored by columns is read whole for each band of about this many values.
TRANSPOSED_BAND_VALUES = 1 << 24

# If this many files, spread over a long list, have the same columns, the others are assumed to
# have them too until a task opens them.
SAMPLED_FILE_COUNT = 4
# Headers are requested this many at a time. A local one takes 0.1 ms, most of it with the GIL.
MAX_REMOTE_REQUESTS = 32
MAX_LOCAL_REQUESTS = 4
LOCAL_FILES_PER_CALL = 200

# Files up to the first size are coalesced into batches of the second. After this many batches
# whose files differ in schema, a task stops coalescing.
MAX_COALESCED_FILE_BYTES = 512 << 10  # at twice that, nothing is gained
MAX_COALESCED_BYTES = 8 << 20  # 2 MB costs a tenth more
MAX_COALESCE_FAILURES = 2

# pyarrow holds whole row groups, unless it reads through a buffer: 96 MB against 2 MB for a file
# of 8 columns. Remotely a buffer means a request per column, so row groups are fetched ahead.
PARQUET_BUFFER_BYTES = 1 << 14  # what it holds of a page is copied twice: 1 MB costs a tenth more
MAX_PARQUET_PREFETCH_BYTES = 128 << 20
# What pyarrow holds for a column in a large row group: a page, and a dictionary of up to 1 MB both
# as read and as decoded.
PARQUET_BYTES_PER_COLUMN = 3 << 20
MAX_READER_BYTES_PER_CORE = 128 << 20  # larger readers share threads, which keeps a scan under 1 GB
# A short row group is decoded this many columns at a time. See the benchmark of 3,000 columns.
MAX_PARQUET_DECODE_COLUMNS = 250

CSV_BLOCK_BYTES = 4 << 20  # Arrow needs a line to fit, so no less than the limit on its length
# Plain numbers are read this much at a time, and divided among Arrow's threads in these chunks.
# Twice both sizes cost 8% more on two cores, and a quarter of them 10%.
CSV_READ_BYTES = 8 << 20
CSV_THREAD_BYTES = 512 << 10


# Each block costs Python calls and GIL switches. A scan of 128 Parquet columns took 0.50 s in
# blocks of 2 million values, 0.44 s with 6 and 0.42 s with 12, but that took over 1 GB. At 16
# columns a third of one of pyarrow's row groups is quickest, by 4% over a quarter and a half. A
# whole one holds the GIL for half as long, but takes over 1 GB.
# Not powers of two, at which the columns of a tile collide in the cache.
BLOCK_VALUES = 9_000_000
MAX_BLOCK_ROWS = 350_000
MIN_WIDE_BLOCK_ROWS = 4096  # with fewer, adding up a wide product costs as much as making it
MAX_BLOCK_VALUES = 16_000_000  # 128 MB, even so
MAX_SMALL_ARRAY_VALUES = 1 << 21  # smaller NumPy arrays skip the planner and the executor

# The most coalesced files, and the most short tables that the Parquet writer concatenates.
MAX_COALESCED_COUNT = 256

MIN_PARTITION_VALUES = 1 << 20  # about 5 ms of work: less does not amortize a thread
MAX_PARTITION_VALUES = 1 << 25  # 0.14 s at 16 columns, which is what an interruption loses
# So that merging a task's matrices costs 1% of computing them.
MIN_PARTITION_ROWS_PER_COLUMN = 100
# Assumed in the matrices of all groups of `by`, whose number is unknown.
ASSUMED_GROUPED_VALUES = 300_000
FILE_OPEN_COST_VALUES = 100_000  # opening a file takes as long as reading this many values

# The model of a task's time, fitted to the narrow and mid benchmarks.
SECONDS_PER_VALUE = 8 / 2.1e9
SECONDS_PER_PRODUCT = 1 / 37e9
SCHEDULER_SECONDS = 0.002  # that a cluster's scheduler spends on a task and its merge
# The share of the scheduler's time that tasks may take, so that it has room for bursts.
MAX_SCHEDULER_SHARE = 0.25

# Tasks per thread. A cluster's worker receives its next task early, and no idle worker steals
# it, so its tasks are shorter.
TASKS_PER_THREAD = 4
TASKS_PER_WORKER_THREAD = 8
# Per local thread: Dask takes quadratic time to order a longer chain.
MAX_GRAPH_TASKS_PER_THREAD = 64
# Per thread of a cluster, which bounds the graph and the partial results.
MAX_PENDING_TASKS_PER_THREAD = 3
# With 256 tasks on 4 threads, merging two at a time held 11 results, and eight at a time 19.
MAX_MERGE_FAN_IN = 8
MAX_FAN_IN_VALUES = 1 << 20  # the largest result that is merged that many at a time

MIN_BLAS_THREADING_COLUMNS = 1500  # for a few such blocks, a matrix per thread costs more

COMPARED_LABEL_COUNT = 1 << 16  # at each end of paired sources; a few milliseconds of reading
OUTPUT_ROW_GROUP_VALUES = 1 << 20  # a Parquet writer holds a footer entry for each row group
OUTPUT_CHUNK_VALUES = 1 << 18  # 2 MB in a chunk of Zarr output

# Tasks in one graph for a cluster. Each graph costs a round trip, and its tasks wait for all of it.
MIN_SUBMITTED_TASKS = 8
MAX_SUBMITTED_TASKS = 256
MAX_CACHED_TASK_BYTES = 4 << 20  # a worker caches what tasks share, up to this size
# Footers are left to the tasks if there are this many files for each thread, or the files are no
# larger than a task. The last file then leaves the other threads idle for at most a sixteenth.
MIN_FILES_PER_THREAD = 16


# The compiled dense kernel
# Rows multiplied at a time. 64 costs 8% more at 16 float64 columns and 10% at 256 float32 ones;
# 512 gains at most 3%, and lengthens the float32 sums.
MAX_RUN_ROWS = 256
# The next rows are prefetched during the products, if a sorted window takes at most this much.
MAX_PREFETCHED_BYTES = 1 << 20
# Rows per group that are sorted together. With 10 groups of 16 to 256 Arrow columns, 32 and 256
# cost up to 12% and 25% more.
SORTED_ROWS_PER_GROUP = 64
# The largest tile of many groups: a share of the last-level cache.
MAX_SORTED_TILE_BYTES = 4 << 20
# Beyond this width, centering costs little beside the product, which is left to BLAS. At 256
# columns the compiled code is 13% ahead in float64 and level in float32.
MAX_COMPILED_COLUMNS = 256
# The products of a block's groups that are held at once, which bounds the scratch memory.
MAX_SUMS_BYTES = 32 << 20
# Scores of more components than this are left to BLAS.
MAX_COMPILED_OUTPUTS = 16

# When Numba is loaded
# Importing Numba and loading a cached kernel.
NUMBA_LOAD_SECONDS = 0.6
# A job that would save less than this never counts toward loading Numba.
MIN_SAVED_SECONDS = 0.02
# What compiled code saves on a byte of dense rows: a float64 value takes 0.9 ns less from arrays,
# and 1.3 to 2.3 ns less from Parquet.
SAVED_SECONDS_PER_BYTE = 1.3e-9 / 8
# The NumPy calls for one group of one block.
SAVED_SECONDS_PER_GROUP = 2e-5
# On each ordered pair of entries in a sparse row.
SAVED_SECONDS_PER_PAIR = 1e-8

# Tiles for BLAS
# The target size of a tile, which stays in the cache.
TILE_BYTES = 2 << 20
# The size to which it may grow so that a wide product has enough rows.
MAX_TILE_BYTES = 64 << 20
# The largest buffer that a thread keeps after a scan.
MAX_SCRATCH_BYTES = 64 << 20
# From this width, short blocks are buffered, up to this many rows for each group. A stream of
# 100 batches of 32 × 1,000 takes 108 ms with the buffer, and 337 ms without.
MIN_BUFFERED_COLUMNS = 128
MAX_BUFFERED_ROWS = 4096

# Sparse rows
# The part of the products that is filled at a time. At 2,000 columns, 1 MB costs 25% more, and
# the whole 16 MB 75%.
SPARSE_BAND_BYTES = 4 << 20
# Without Numba, the products of entries that are formed at a time, at 20 bytes each. At
# 100,000 × 1,000 and 0.5% density, 2^14 costs 65% more and 2^20 9%.
MAX_GATHERED_ENTRIES = 1 << 18
# Columns that are filled in more rows than this are made dense, in at most 10 times their memory.
MAX_SPARSE_DENSITY = 0.1
# Groups of narrow sparse rows with fewer cells than this are made dense, and multiplied together:
# SciPy's calls for one group take as long as that many cells do.
MIN_SPARSE_GROUP_VALUES = 100_000
# More levels than this are coded as a sparse matrix, whose 16 bytes a row are then fewer.
MAX_DENSE_LEVELS = 16


# Up to this width, solver="auto" keeps statistics whatever the shape. This is documented behavior.
MAX_AUTO_COVARIANCE_COLUMNS = 10_000

# Low-rank moments
# Below this width the matrix takes at most 8 MB.
MIN_LOW_RANK_COLUMNS = 1000
# The most rows per column. The factor then takes a quarter of the matrix's memory.
MAX_LOW_RANK_ROWS_PER_COLUMN = 0.25

# The Gram solver
PANEL_VALUES = 1 << 23  # 64 MB of a wide view at a time
MIN_PANEL_COLUMNS = 1024  # so that its product with itself is efficient

# The iterative solver: directions
# Views up to this width are taken whole, which costs about as much as four passes with a block.
MAX_FULL_BASIS_COLUMNS = 128
# Directions in a pass, at least. Reading costs about as much as multiplying by this many.
WIDE_BLOCK_DIRECTIONS = 32
# Directions in a pass for the principal axes of sparse rows in memory, where a pass costs only
# its products: one cache line for each column.
NARROW_BLOCK_DIRECTIONS = 8
# Blocks in a basis, after which it is truncated to the best half.
MAX_WIDE_BLOCKS = 8
MAX_NARROW_BLOCKS = 16
# The limit on passes with wide blocks. Narrow blocks get the same total number of directions.
MAX_PASSES = 300

# The iterative solver: rows
# Rows that had to be decoded are cached between passes if they fit both limits.
MAX_CACHED_BYTES = 1 << 30
MAX_CACHED_MEMORY_SHARE = 1 / 8  # of the machine's memory
# Otherwise they go to scratch files, up to a share of memory that the system's cache can spare.
MAX_SPILLED_MEMORY_SHARE = 1 / 4
# A centered tile of dense rows.
TILE_ROWS = 256
TILE_COLUMNS = 512
# Values from which float32 products are tried. A pass over fewer takes under 0.1 s.
MIN_FLOAT32_VALUES = 1 << 24
# An estimate of what compiled code saves on one sparse entry, over all of a fit's passes.
SAVED_SECONDS_PER_ENTRY = 2e-7

# Rough costs by which solver="auto" chooses. The shapes in benchmarks/iterative.py check them.
SOLVER_SECONDS_PER_VALUE = 1.5e-9  # to read and center a stored value
SOLVER_SECONDS_PER_PRODUCT = 1 / 35e9  # for a multiplication and addition in BLAS
SECONDS_PER_SPARSE_PRODUCT = 1 / 5e9
EXPECTED_PASSES = 9  # a PCA took 7 on variances that fall as 1/i, and 19 on pure noise
GRAM_READ_COUNT = 6  # two passes that also scale the columns, after a copy
SOLVE_PRODUCTS = 2  # times the cube of the matrix's side
BASIS_PRODUCTS = 60  # in a pass, times the columns and the square of the block
# Rows that are read to see how sparse the data is.
SPARSITY_SAMPLE_ROWS = 64


# Columns from which a few eigenvectors come from Lanczos iteration.
MIN_LANCZOS_COLUMNS = 300
# Columns from which a solve imports SciPy for its LAPACK routines. Below, NumPy's slower ones
# finish before that import would.
MIN_SCIPY_COLUMNS = 1000
# The single columns of each view from which a sparse search also starts. Each is a whole search.
SINGLE_COLUMN_STARTS = 5


# A checkpoint is written at most this often, and only so often that writing takes this share of
# the time: an interruption then loses little, and a scan hardly slows down.
MIN_CHECKPOINT_SECONDS = 0.5
MAX_CHECKPOINT_TIME_SHARE = 0.02

# Rows of each file whose hashes an update keeps, at 8 bytes each. A rejection needs about 6.
HASHED_ROWS_PER_FILE = 32
# Columns that are hashed. More distinguish rows of integers better, and cost more calls per file.
MAX_HASHED_COLUMNS = 6
# Values of new rows that are compared with the samples at once: 32 MB.
SCREENED_CHUNK_VALUES = 1 << 22
# A scan or fit of up to this many values digests them all, as every update does: about 2 ms.
MAX_DIGESTED_SCAN_VALUES = 1 << 22
# The largest probability that an update rejects new rows that resemble counted ones by chance.
MAX_FALSE_REFUSAL_PROBABILITY = 1e-9

# An unreadable file may still be being written for this long; a large upload can take an hour.
MAX_UNREADABLE_SECONDS = 3600
# Up to this many new files, an update reads their footers itself, and otherwise its tasks do.
MAX_CLIENT_OPENED_FILES = 100
# A text file without a final newline counts as complete once it is unmodified for this long.
MIN_UNTERMINATED_AGE_SECONDS = 60

# Replacing one file reads its bucket again, which is then under 2% of the data. Each bucket
# also adds 0.05 ms to every update, at 32 columns.
MAX_BUCKET_COUNT = 64
# Every update rewrites all buckets, so they may take only a small share of the bytes that they
# summarize, between a size that costs next to nothing and one that is still quick to upload.
MAX_BUCKET_DATA_SHARE = 0.005
FILE_OPEN_COST_BYTES = 500_000  # opening a file counts as reading this much
MIN_BUCKET_BYTES = 2 << 20
MAX_BUCKET_BYTES = 64 << 20
# Moments disclose their rows if there are few: a smaller bucket is merged with a neighbor.
MIN_BUCKET_ROWS = 100
# So is a bucket with a smaller share of a group, since the moments of 2 rows determine both.
MIN_BUCKET_GROUP_ROWS = 3

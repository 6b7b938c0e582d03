"""The sizes past which a table is refused."""

from keras_lbd.training.errors import check_limit

MIN_ROWS = 10
MAX_COLUMNS = 5_000
MAX_CATEGORIES = 50_000
MAX_CLASSES = 1_000
MAX_TARGETS = 100
MAX_LINE_CHARACTERS = 2**22
# The rest apply to what is read whole. Prediction streams text and Parquet files of any length.
MAX_CELLS = 200_000_000
MAX_UNPACKED_BYTES = 2**31


def check_width(columns: int, name: str) -> None:
    """Refuses a table with too many columns."""
    check_limit(columns, MAX_COLUMNS, f"columns in {name}", "Keep fewer, or use an .npz file.")


def check_size(name: str, cells: int = 0, unpacked_bytes: int = 0) -> None:
    """Refuses a table that is too large to read whole."""
    fix = "Use a sample of its rows, or train from a Parquet file with --stream."
    check_limit(cells, MAX_CELLS, f"cells in {name}", fix)
    check_limit(unpacked_bytes, MAX_UNPACKED_BYTES, f"unpacked bytes in {name}", fix)


def check_target_count(count: int) -> None:
    """Refuses too many targets for one run."""
    check_limit(count, MAX_TARGETS, "targets", "Train on fewer at a time.")

"""Size, time and memory limits for data files and chat templates. docs/data.md lists them."""

ROW_CHARACTERS = 16 << 20
NESTING = 64
FILE_BYTES = 64 << 30
SMALL_BYTES = 256 << 20
"""A file that decompresses to at most this size is exempt from COMPRESSION_RATIO."""
COMPRESSION_RATIO = 500
SHARED_STRINGS = 4 << 20
"""The maximum number of shared strings in a workbook, since all are held in memory."""
TEMPLATE_CHARACTERS = 1 << 20
RENDERED_CHARACTERS = 4 * ROW_CHARACTERS
RENDER_SECONDS = 5
WORKER_BYTES = 4 << 30
IMAGE_BYTES = 32 << 20
IMAGE_PIXELS = 64_000_000


def max_uncompressed_bytes(compressed_bytes: int) -> int:
    return min(FILE_BYTES, max(SMALL_BYTES, compressed_bytes * COMPRESSION_RATIO))

"""Lists the paths of the images that a source's rows name, for `lorakeet submit` to upload. It does not import torch.

It reads a `PathsRequest` as JSON on stdin, and prints a JSON list of absolute paths.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lorakeet.api.uris import parse_uri
from lorakeet.protocol.check_result import PathsRequest
from lorakeet_trainer.data.file_formats.dispatch import read_rows
from lorakeet_trainer.data.images.collect import image_sources, may_have_images
from lorakeet_trainer.data.row_formats.image_parts import is_embedded
from lorakeet_trainer.data.types import FileError


def image_paths(request: PathsRequest) -> Iterator[str]:
    source, row_type = request.source, request.spec.objective.info.row_type
    for file in map(Path, request.files):
        with tempfile.TemporaryDirectory() as scratch, suppress(FileError):  # Preflight reports it.
            rows = read_rows(file, file.name, source, Path(scratch), row_type, warn=lambda _: None)
            for _, value in islice(rows, source.max_rows):
                if may_have_images(value, source.columns):
                    found = image_sources(value, source.columns, request.spec, Counter()) or []
                    paths = (each for each in found if not (is_embedded(each) or parse_uri(each).scheme))
                    yield from (str(file.parent / each.replace("\\", "/")) for each in paths)


if __name__ == "__main__":
    print(json.dumps(sorted(set(image_paths(PathsRequest.model_validate_json(sys.stdin.buffer.read()))))))

"""Activations kept on disk, since a deep model's would not fit in memory."""

from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lowering.errors import LoweringError
from lowering.tools.verify.rounding import Floats


class ActivationStore(AbstractContextManager["ActivationStore"]):
    """Named [tokens, width] arrays that grow by rows."""

    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="lowering-verify-")
        self._widths: dict[str, int] = {}

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def append(self, name: str, rows: Floats) -> None:
        self._widths[name] = rows.shape[1]
        try:
            with Path(self._folder.name, name).open("ab") as file:
                file.write(np.ascontiguousarray(rows, np.float32).data)
        except OSError as error:
            raise LoweringError(
                f"{self._folder.name}: {error.strerror}; set TMPDIR to a folder with more room, "
                "or lower --tokens"
            ) from None

    def read(self, name: str, rows: slice | None = None) -> Floats:
        width = self._widths[name]
        first, count = (rows.start, (rows.stop - rows.start) * width) if rows else (0, -1)
        path = Path(self._folder.name, name)
        return np.fromfile(path, np.float32, count, offset=first * width * 4).reshape(-1, width)

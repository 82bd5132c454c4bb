"""Lets a test read the most memory that MLX's arrays have taken in a running server."""

import threading
import time
from pathlib import Path

_SECONDS_BETWEEN_REPORTS = 0.02


def report_peak(path: str) -> None:
    """Keep writing the peak, in bytes, to the file at `path`."""
    import mlx.core as mx

    def report() -> None:
        draft = Path(f"{path}.new")
        while True:
            draft.write_text(str(mx.get_peak_memory()))
            draft.replace(path)
            time.sleep(_SECONDS_BETWEEN_REPORTS)

    threading.Thread(target=report, daemon=True).start()


def read_peak(path: Path) -> int:
    """Return the peak from a report that is written after this call."""
    for _ in range(2):
        path.unlink()
        while not path.exists():
            time.sleep(_SECONDS_BETWEEN_REPORTS)
    return int(path.read_text())

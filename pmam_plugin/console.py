"""How our programs talk: log lines that leave progress bars whole, tables of results, and one-line errors."""

import io
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from pmam_plugin.errors import PmamError

HEADLINES = ("psds1", "psds2", "collar_f1", "intersection_f1", "segment_f1", "mpauc")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record), sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show our log, and end the program with a message instead of a traceback when the cause is known."""
    logger, handler = logging.getLogger("pmam_plugin"), _AboveBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        yield
    except (PmamError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def text_table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    )


def metrics_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    columns = [name for name in HEADLINES if any(name in metrics for metrics in rows.values())]
    lines = [["", *columns, "clips"]]
    for label, metrics in rows.items():
        cells = (f"{metrics[name]:.4f}" if name in metrics else "-" for name in columns)
        lines.append([label, *cells, "{scored} of {listed}".format_map(metrics["coverage"])])
    return text_table(lines)


def show_results(results: Mapping[str, Any], folder: object) -> None:
    rows = {
        f"{split}, {method}": metrics
        for split in ("test", "maestro_test")
        for method, metrics in results.get(split, {}).items()
    }
    logging.getLogger("pmam_plugin").info("%sResults are in %s", f"\n{metrics_table(rows)}\n\n" if rows else "", folder)

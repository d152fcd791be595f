"""How our programs talk: log lines that leave progress bars whole, tables of results, and one-line errors."""

import io
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from pmam_plugin.errors import PmamError
from pmam_plugin.report import result_rows
from pmam_plugin.terminal import text_table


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


def show_results(results: Mapping[str, Any], folder: object) -> None:
    """Log a run's test scores, its table by class and the verdicts."""
    parts = []
    if by_test := result_rows.metrics_by_test(results):
        parts.append(text_table(result_rows.metrics_table(by_test)))
    if assessment := results.get("assessment"):
        title = f"By class, after {assessment['method']} and at the thresholds that `pmam predict` uses:"
        parts.append(f"{title}\n{text_table(result_rows.class_table(assessment))}")
    if remarks := result_rows.remarks(results):
        parts.append("\n".join(remarks))
    logging.getLogger("pmam_plugin").info("%sResults are in %s", "".join(f"\n{part}\n" for part in parts), folder)

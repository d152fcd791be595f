"""A page that shows each class by day and hour."""

from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path

from pmam_plugin.errors import InputError
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.batch.formats import count_by_hour
from pmam_plugin.report import figures
from pmam_plugin.report.pages import embedded, write_page
from pmam_plugin.terminal import progress

PAGE = "activity.html"


def write_activity(folder: ResultsFolder) -> Path:
    """Returns the page's path."""
    seconds: dict[tuple[str, datetime], float] = defaultdict(float)
    counts: dict[tuple[str, datetime], Counter[str]] = defaultdict(Counter)
    for site, hour, recorded, found in count_by_hour(folder.results(), folder.origins):
        on_the_clock = datetime.fromisoformat(hour).replace(tzinfo=None)
        seconds[site, on_the_clock] += recorded
        counts[site, on_the_clock] += found
    if not seconds:
        raise InputError(f"{folder.path}: no recording has a start time. Give `pmam predict` a --time-format.")
    detected = [name for name in folder.classes if any(found[name] for found in counts.values())]
    pictures = {
        name: embedded(figures.activity({key: 3600 * counts[key][name] / seconds[key] for key in seconds}))
        for name in progress(detected, "drawing")
    }
    silent = [name for name in folder.classes if name not in detected]
    content = {"found": folder.path.name, "pictures": pictures, "silent": silent}
    folder.outputs.write(PAGE, lambda path: write_page(path, "activity.html", **content))
    return folder.path / PAGE

"""A page that shows each class by day and hour."""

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
    tallies = count_by_hour(folder.results(), folder.origins, zones=False)
    if not tallies:
        raise InputError(f"{folder.path}: no recording has a start time. Give `pmam predict` a --time-format.")
    pictures = {}
    silent: list[str] = []
    unmeasurable: list[str] = []
    for name in progress(folder.classes, "drawing"):
        rates = {
            (site, datetime.fromisoformat(hour)): 3600 * tally.counts[name] / tally.seconds
            for (site, hour), tally in tallies.items()
            if name not in tally.unmeasurable
        }
        if any(rates.values()):
            pictures[name] = embedded(figures.activity(rates))
        else:
            (silent if rates else unmeasurable).append(name)
    content = {"found": folder.path.name, "pictures": pictures, "silent": silent, "unmeasurable": unmeasurable}
    folder.outputs.write(PAGE, lambda path: write_page(path, "activity.html", **content))
    return folder.path / PAGE

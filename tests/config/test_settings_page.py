import re
from pathlib import Path

from settings_page import settings_page

from pmam_plugin.config import Config
from pmam_plugin.config.loading import setting_keys


def test_the_page_is_current():
    """`make settings` writes it again."""
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8") == settings_page()


def test_every_setting_is_on_the_page_with_a_description():
    page = settings_page()
    descriptions = re.findall(r"^\| `([\w.]+)` \| .* \| (.*) \|$", page, re.MULTILINE)
    assert [key for key, description in descriptions if not description.endswith(".")] == []
    twins = tuple(re.findall(r"^## `([\w.]+)`\n\nAs ", page, re.MULTILINE))
    keys = {re.sub(r"^postprocess\.\w+", "postprocess.NAME", key) for key in setting_keys(Config)}
    assert {key for key in keys if not key.startswith(twins)} <= {key for key, _ in descriptions}

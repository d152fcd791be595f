import pytest

from pmam_plugin import files
from pmam_plugin.errors import InputError


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.tsv").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match=r"huge\.tsv: larger than 256 MB"):
        files.read_text(tmp_path / "huge.tsv")

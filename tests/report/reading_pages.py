"""What the tests of pages share."""

import base64
import re

HOSTILE = "<script>$^$&"


def embedded(page, kind):
    return [base64.b64decode(found) for found in re.findall(rf'"data:{re.escape(kind)};base64,([^"]+)"', page)]

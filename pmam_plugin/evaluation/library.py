"""The scoring libraries, imported without their warnings about pkg_resources."""

import warnings

with warnings.catch_warnings(action="ignore"):
    import sed_scores_eval

__all__ = ["sed_scores_eval"]

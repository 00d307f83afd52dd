"""Relates the model that answered a call to the model that was requested."""

import re
from functools import lru_cache

_SNAPSHOT_SUFFIX = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{3,4}|\d{8})$")


@lru_cache(1024)
def select_monitored_model(model: str | None, requested_model: str, provider: str | None) -> str:
    """Return the name that rules and baselines use: the requested one if it is an alias of `model`.

    An alias is a name without its snapshot date, or an Azure deployment. A fallback model is not an alias.
    """
    if not model or (provider or "").lower().startswith("azure"):
        return requested_model
    name, alias = model.rpartition("/")[2], requested_model.rpartition("/")[2].removesuffix("-latest")
    return requested_model if alias in (name, _SNAPSHOT_SUFFIX.sub("", name)) else model

"""Which `Data.info` a model is built with: the data's, or that of the weights that it starts from."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from accel_train.base.errors import shortlist
from accel_train.base.hazards import RULES, Hazard, refuse
from accel_train.config.privacy import PRIVATE, info_for_sharing
from accel_train.config.task_lookup import is_same_task
from accel_train.context import Run
from accel_train.storage import weight_sources

log = logging.getLogger(__name__)

OF_IDS = re.compile(r"ids?\b|idx|ind(ex|ices)|class|label|categor|vocab|alphabet|token|joint|parent", re.I)
OF_AMOUNTS = re.compile(r"count|freq|size|shape|num|weight|hist|len|per_|\bn_", re.I)


def data_info_for(run: Run) -> Mapping[str, Any]:
    """Stored weights keep the bounds and scales that they were trained with. Their names must be the data's too."""
    config, own = run.config, run.data.info
    if run.checkpoint:
        return run.checkpoint.info.data_info
    if config.init_from is None:
        return own
    info = weight_sources.read_info(config.init_from)
    stored = {key: value for key, value in info.data_info.items() if not (key in own and PRIVATE in str(value))}
    is_kept = is_same_task(info.config.get("recipe"), type(run.task)) and (config.init_strict or config.eval_only)
    differing = [key for key in own if stored.get(key, own[key]) != own[key]]
    renamed = [key for key in differing if _names_in(stored[key], key) != _names_in(own[key], key)]
    if renamed and (is_kept or config.eval_only) and not config.accept_changes:
        other_way = (
            "Give data with the same." if config.eval_only else "Add --no-init-strict to build it for this data."
        )
        hazard = Hazard(
            "data",
            f"The data gives another {shortlist(renamed)} than {config.init_from} was trained with, so the model would "
            "take its inputs or outputs for others.",
            f"{other_way} If the stored one holds for this data too, add --accept-changes.",
        )
        refuse(RULES if config.eval_only else run.rules, hazard)
    if differing and is_kept:
        log.info(f"The model keeps the {shortlist(differing)} that {config.init_from} was trained with.")
    return own | stored if is_kept else own


def _names_in(value: Any, key: str) -> Any:
    """Its texts, and the whole numbers that are ids. None for measures, counts and paths."""
    if isinstance(value, dict):
        if all(type(item) is int for item in value.values()):
            return value if _are_ids(list(value.values()), key) else sorted(value)
        return {own: names for own, item in value.items() if (names := _names_in(item, own)) is not None} or None
    if isinstance(value, list):
        if all(type(item) is int for item in value):
            return value if _are_ids(value, key) else None
        return [names for item in value if (names := _names_in(item, key)) is not None] or None
    return value if isinstance(value, str) and PRIVATE not in info_for_sharing(value) else None


def _are_ids(numbers: list[int], key: str) -> bool:
    if OF_AMOUNTS.search(key):
        return False
    return bool(OF_IDS.search(key)) or sorted(numbers) == list(range(len(numbers)))

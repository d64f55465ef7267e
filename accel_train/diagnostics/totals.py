"""Notice a dict of loss terms that holds their total too, so that each would count twice."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from accel_train.base.errors import shortlist
from accel_train.base.hazards import Hazard

ADDS_OR_SCALES = re.compile(r"(Add|Sub|Mul|Div|Sum|Mean|Stack|ToCopy|View|Clone|Neg)Backward\d?")
NAME_OF_A_TOTAL = re.compile(r"total|objective|overall|^(loss|sum|all)$", re.I)
MAX_NODES = 200


def find_total(terms: Mapping[str, Tensor], stated: Collection[str]) -> Hazard | None:
    """`terms` are those that have a weight, and `stated` those whose weight the user has set. Waits for the device."""
    values = {name: value.item() for name, value in terms.items()}
    for name, value in terms.items():
        others = {other: term for other, term in terms.items() if other != name}
        parts, is_named_so = _parts_in_graph(value, others), NAME_OF_A_TOTAL.search(name)
        # Parts that were detached for the log are in no graph, and still count twice in the logged loss.
        is_sum = values[name] and math.isclose(values[name], sum(values[other] for other in others), rel_tol=1e-6)
        if not parts and is_sum and (is_named_so or len({term.requires_grad for term in terms.values()}) > 1):
            parts = [other for other in others if values[other]]
        if name not in stated and (len(parts) > 1 or (parts and is_named_so)):
            return Hazard(
                "loss terms",
                f"The loss term {name!r} is a sum of {shortlist(parts)}. "
                "The objective adds up all terms, so those count twice.",
                f"To minimise it alone, only log its parts: --loss-weights {' '.join(f'{part} 0' for part in parts)}. "
                f"If they should count twice: --loss-weights {name} 1.",
            )
    return None


def _parts_in_graph(total: Tensor, others: Mapping[str, Tensor]) -> list[str]:
    """The other terms from which this one is reached by adding and scaling alone."""
    names = {term.grad_fn: name for name, term in others.items() if term.grad_fn is not None}
    pending: list[Any] = [total.grad_fn]
    found = []
    for _ in range(MAX_NODES):
        if not pending:
            break
        if (node := pending.pop()) in names:
            found.append(names[node])
        elif node is not None and ADDS_OR_SCALES.fullmatch(node.name()):
            pending += [source for source, _ in node.next_functions]
    return [name for name in others if name in found]

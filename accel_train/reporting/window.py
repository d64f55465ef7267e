"""Sums and counts, divided last."""

from collections.abc import Mapping


class Window:
    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, count) in sums.items():
            known_total, known_count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = (known_total + total, known_count + count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items() if count}


def name_terms(means: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """`loss` is the objective's name. A term of that name shows as `loss_term`, unless it is all of the objective."""
    named = {("loss_term" if term == "loss" else term): mean for term, mean in means.items()}
    if {term: weight for term in means if (weight := weights.get(term, 1.0))} == {"loss": 1.0}:
        del named["loss_term"]
    return named

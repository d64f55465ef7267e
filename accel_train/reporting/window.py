"""Sums and counts, divided last."""

from collections.abc import Collection, Mapping


class Window:
    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, count) in sums.items():
            known_total, known_count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = (known_total + total, known_count + count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items() if count}


def name_terms(
    means: Mapping[str, float], weights: Mapping[str, float], taken: Collection[str] = ()
) -> dict[str, float]:
    """The terms by their names in the log. One named like a metric of the loop, as `lr` is, shows as `lr_term`.

    `loss` is the objective's name. A term of that name is left out if it is all of the objective.
    """
    named = {(f"{term}_term" if term == "loss" or term in taken else term): mean for term, mean in means.items()}
    if {term: weight for term in means if (weight := weights.get(term, 1.0))} == {"loss": 1.0}:
        del named["loss_term"]
    return named

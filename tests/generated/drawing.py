"""Draw a task and its settings: at random, or so that few draws cover every pair."""

import itertools
import random
import runpy
from dataclasses import dataclass

from loop_edits import EDITS, SOURCE, patched

from generated.choices import Choice
from generated.habits import HABITS
from generated.settings import DEFAULTS, LOOP_EDITS, SETTINGS

CHOICES = {choice.name: choice for choice in [*HABITS, *SETTINGS]}
CHANCE, CHANCE_OF_SLOT = 0.13, 0.6
"""Of a choice with the weight 1, and at most of all those of one slot together."""


@dataclass(frozen=True)
class Draw:
    choices: tuple[Choice, ...]

    @classmethod
    def of(cls, names):
        """From the words that `str` gives."""
        return cls(tuple(choice for name, choice in CHOICES.items() if name in names.split()))

    def __str__(self):
        return " ".join(choice.name for choice in self.choices)

    def __contains__(self, tag):
        return any(tag in choice.marks for choice in self.choices)

    def plus(self, *names):
        return Draw.of(" ".join([str(self), *names]))

    def without(self, tag):
        """Its settings of that kind go, and those that need them. The task stays."""
        left = Draw(tuple(choice for choice in self.choices if choice.is_habit or tag not in choice.marks))
        unmet = next((c for c in left.choices if c.needs and c.needs not in left and not c.is_habit), None)
        return left.without(unmet.name) if unmet else left

    def clashes(self, field):
        return any(
            not other.marks.isdisjoint(getattr(choice, field).split())
            for choice, other in itertools.permutations(self.choices, 2)
        )

    @property
    def makes_sense(self):
        slots = [choice.slot for choice in self.choices if choice.slot]
        has_needs = all(choice.needs in self for choice in self.choices if choice.needs)
        return len(set(slots)) == len(slots) and has_needs and not self.clashes("senseless")

    @property
    def may_be_refused(self):
        return self.clashes("refused")

    def flags(self, start):
        defaults = [flags for slot, flags in DEFAULTS.items() if slot not in self]
        batch = "" if "larger-batch" in self or "BatchSampler" in self else "--batch-size 8"
        return " ".join([batch, *defaults, *(choice.flags for choice in self.choices)]).format(start=start)

    def write_task(self, folder):
        """Returns its name for a command line. What is about the whole model comes first, to wrap the rest."""
        habits = sorted((choice for choice in self.choices if choice.is_habit), key=lambda c: c.slot != "origin")
        bases = ", ".join(f"habits.{name}" for name in [*(habit.name for habit in habits), "Base"])
        path = folder / f"drawn_{folder.name.replace('-', '_')}.py"
        if not path.exists():
            imports = "from dataclasses import dataclass\n\nfrom generated import habits"
            path.write_text(f"{imports}\n\n\n@dataclass\nclass Drawn({bases}):\n    pass\n")
        return f"{path}:Drawn"

    def loop(self, folder):
        name = next((choice.name for choice in self.choices if choice.slot == "loop"), None)
        if name is None:
            return None
        path = folder / f"{name}.py"
        if not path.exists():
            path.write_text(patched(SOURCE, EDITS[LOOP_EDITS[name]]) if LOOP_EDITS[name] else SOURCE)
        return runpy.run_path(path)["train"]


def with_needs(choice):
    return [choice.name, *(with_needs(CHOICES[choice.needs]) if choice.needs else [])]


def draw(seed, *given):
    """Nothing steers it around refused pairs. A launch or --compile is only there if it is `given`."""
    chance, drawn = random.Random(seed), Draw.of(" ".join(given))
    order = chance.sample(list(CHOICES.values()), len(CHOICES))
    for choice in sorted(order, key=lambda choice: len(with_needs(choice))):
        rivals = sum(other.weight for other in order if choice.slot and other.slot == choice.slot)
        if chance.random() < choice.weight * min(CHANCE, CHANCE_OF_SLOT / (rivals or 1)):
            wider = drawn.plus(*(with_needs(choice) if choice.is_habit else [choice.name]))
            drawn = wider if wider.makes_sense else drawn
    return drawn


def is_quick(choice):
    return not {"two", "stand-in", "compile"}.intersection(with_needs(choice))


def pairs():
    """Each habit with each setting that needs no launch and no compiler, as the smallest draw that has both."""
    together = {
        (habit.name, setting.name): Draw.of(" ".join(with_needs(habit) + with_needs(setting)))
        for habit in HABITS
        for setting in filter(is_quick, SETTINGS)
    }
    return {pair: drawn for pair, drawn in together.items() if drawn.makes_sense}


def refused_when_sharded():
    """Each alone, since among others one refusal hides the next, and chance seldom draws a sharded run."""
    draws = [Draw.of(" ".join(["two", "shard", *with_needs(choice)])) for choice in CHOICES.values()]
    return [drawn for drawn in draws if drawn.makes_sense and drawn.may_be_refused]


def covering_draws(most_habits=12):
    """Greedily. A pair that may be refused gets a draw of its own, where it hides no other."""
    chance, smallest = random.Random(0), pairs()
    draws = [drawn for drawn in smallest.values() if drawn.may_be_refused]
    missing = [pair for pair, drawn in smallest.items() if not drawn.may_be_refused]
    chance.shuffle(missing)
    while missing:
        # The settings and habits of crowded slots are the bottleneck, so they are served first.
        missing.sort(key=lambda pair: -sum(bool(CHOICES[name].slot) for name in pair))
        drawn, names, barred = Draw(()), set(), set()
        for pair in missing:
            if names.issuperset(pair) or not barred.isdisjoint(pair):
                continue
            for name in [name for name in pair if name not in names]:
                if not _is_sound(drawn.plus(*with_needs(CHOICES[name])), most_habits):
                    barred.add(name)
            if barred.isdisjoint(pair) and _is_sound(wider := drawn.plus(str(smallest[pair])), most_habits):
                drawn, names = wider, set(str(wider).split())
        draws.append(drawn)
        missing = [pair for pair in missing if not names.issuperset(pair)]
    return draws


def _is_sound(drawn, most_habits):
    return sum(c.is_habit for c in drawn.choices) <= most_habits and drawn.makes_sense and not drawn.may_be_refused

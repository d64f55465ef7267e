"""Print docs/refused.md from the table of refused pairs: `make docs`."""

from accel_train.base.refused_pairs import PAIRS

HEAD = """# Refused pairs

Written from the code by `make docs`. Each of these features works alone, and with every other but these. A run names
the pair before its first step or, where that depends on the data or on the task's code, saves its steps first.

| this | with | why | instead |
|---|---|---|---|
"""


def page():
    return HEAD + "".join(f"| {' | '.join(pair)} |\n" for pair in PAIRS.values())


if __name__ == "__main__":
    print(page(), end="")

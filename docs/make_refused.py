"""Print docs/refused.md from the table of refused pairs: `make docs`."""

from accel_train.base.refused_pairs import PAIRS

HEAD = """# Refused pairs

Written from the code by `make docs`. These features do not work together. The run stops before its first step or, if
the conflict shows only later, saves first.
"""
COLUMNS = "| refused | why | instead |\n|---|---|---|\n"


def page():
    rows = {}
    for first, *rest in PAIRS.values():
        rows.setdefault(first, []).append(f"| {' | '.join(rest)} |\n")
    tables = [f"\n## With {first}\n\n{COLUMNS}{''.join(lines)}" for first, lines in rows.items() if len(lines) > 2]
    others = [f"| {first} {line}" for first, lines in rows.items() if len(lines) <= 2 for line in lines]
    return "".join([HEAD, *tables, "\n## Other pairs\n\n| this | with | why | instead |\n|---|---|---|---|\n", *others])


if __name__ == "__main__":
    print(page(), end="")

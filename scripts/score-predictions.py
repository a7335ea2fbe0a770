#!/usr/bin/env python3
"""Scores `predict` and `plan` on published measurements, and prints the tables of docs/figures.md.

The exit status is 1 if the collectives miss a target on the machines that the model was not fitted to. The tables of
steps and of recipes name the targets that they miss.
"""

import argparse
import sys
from pathlib import Path

from scores import collectives, recipes, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("data", type=Path, help="a folder with the files that that page lists")
    arguments = parser.parse_args()
    machines = [machine.file for machine in collectives.MACHINES]
    for name in [*machines, steps.VTRAIN, steps.SAILOR, *recipes.FILES]:
        if not (arguments.data / name).is_file():
            parser.error(f"{arguments.data} has no {name}: see docs/figures.md")
    missed = collectives.print_table(arguments.binary, arguments.data)
    print()
    steps.print_table(arguments.binary, arguments.data)
    print()
    recipes.print_table(arguments.binary, arguments.data)
    if missed:
        sys.exit("missed the target for: " + "; ".join(missed))


if __name__ == "__main__":
    main()

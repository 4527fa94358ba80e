"""Benchmarks jaxfold on JAX's default device."""

import argparse
import os
import random
import tempfile


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the rows, cases or costs with these names or parts of names")
    parser.add_argument("--odd", action="store_true", help="use neighbouring odd shapes")
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each contender")
    parser.add_argument("--chart", metavar="PNG", help="also draw the ratios")
    parser.add_argument("--sweep", action="store_true", help="instead: the default against JAX on many shapes")
    parser.add_argument("--seed", type=int, help="that the sweep draws its sizes from; by default a fresh one")
    parser.add_argument("--cases", type=int, default=4, help="that the sweep draws from each family")
    parser.add_argument("--costs", action="store_true", help="instead: memory, growth, first, small and eager calls")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="instead: what jf.autotune gains on each row")
    parser.add_argument("--loops", action="store_true", help="instead: attention's CUDA instructions against Triton's")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXFOLD_CACHE_DIR"] = directory  # First calls must really compile.
        from benchmarks import bounds, costs, inner_loops, sweep, table, tuning

        if options.sweep:
            sweep.run(options.names, random.randrange(10**6) if options.seed is None else options.seed, options.cases)
        elif options.loops:
            inner_loops.run()
        elif options.tune:
            tuning.run(options.names, options.odd, options.rounds, options.tune)
        elif options.costs:
            for name, part in costs.PARTS.items():
                if not options.names or name in options.names:
                    part()
        elif not (known := table.chosen_rows(options.names) | table.chosen_rows(options.names, runnable=False)):
            parser.error(f"no row matches {options.names}; the rows are {', '.join(table.ROWS)}")
        else:
            figures = table.run(options.names, options.odd, options.rounds)
            bounds.run({name: row for name, row in known.items() if name not in figures}, options.odd)
            if options.chart:
                from benchmarks import chart

                chart.draw(figures, options.chart)


if __name__ == "__main__":
    main()

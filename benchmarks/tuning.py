"""What `jf.autotune` gains on the rows, timed afresh once it has chosen."""

import functools

import jax

import jaxfold as jf
from benchmarks import measure, table
from jaxfold._config.tuning import entries_of


def run(names, odd, rounds, seconds):
    for name, row in table.chosen_rows(names).items():
        case = table.make_case(row, odd)
        tuning = jf.autotune(case.ours, *case.arguments, seconds=seconds)
        functions = {"default": jax.jit(case.ours).lower(*case.arguments).compile()}
        with tuning:
            functions["tuned"] = jax.jit(case.ours).lower(*case.arguments).compile()
        calls = {kind: functools.partial(function, *case.arguments) for kind, function in functions.items()}
        table.check_values("the default", calls["tuned"](), calls["default"](), case.tolerance)
        times, winners = (
            measure.interleaved(calls, rounds),
            [entry.schedule for entry in entries_of(tuning) if entry.schedule],
        )
        gain = times["default"] / times["tuned"]
        print(f"{name:23} {times['default'] * 1e3:8.2f} ms {gain:.2f}x ", *winners or ["the default"], flush=True)

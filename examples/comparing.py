"""How the examples compare a function with its rival."""

import statistics
import time

import jax


def milliseconds(function, arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return 1000 * (time.perf_counter() - start)


def compare(title, ours, rival, theirs, *arguments):
    """Prints the error and the speed of `ours`. Returns the error, which is relative to the largest result."""
    functions = [jax.jit(function).lower(*arguments).compile() for function in (ours, theirs)]
    pairs = list(zip(*(jax.tree.leaves(function(*arguments)) for function in functions), strict=True))
    largest = lambda arrays: float(jax.numpy.stack([abs(array).max() for array in arrays]).max())
    error = largest(a - b for a, b in pairs) / largest(b for _, b in pairs)
    rounds = [[milliseconds(function, arguments) for function in functions] for _ in range(7)]
    times = [statistics.median(column) for column in zip(*rounds)]
    sizes = [function.memory_analysis().temp_size_in_bytes / 1e6 for function in functions]
    print(f"{title}, on {jax.devices()[0].device_kind}")
    print(f"  largest difference from {rival}: {error:.1e} of the largest result")
    print(f"  jaxfold {times[0]:.1f} ms, {rival} {times[1]:.1f} ms: {times[1] / times[0]:.1f} times the speed")
    print(f"  temporary memory: jaxfold {sizes[0]:.0f} MB, {rival} {sizes[1]:.0f} MB")
    return error

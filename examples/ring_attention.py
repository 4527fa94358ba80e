"""Causal attention over a sequence that is split across devices, with its gradients.

Each device keeps its queries, and the keys and values travel around the ring. After each hop a device resumes its
fold from the state so far, so the forward pass holds one block of keys at a time, and no pass stores scores.

    python examples/ring_attention.py                  # four host devices in one process
    python examples/ring_attention.py --processes 2    # two jax.distributed processes on loopback, two devices each
"""

import argparse
import functools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import jaxfold as jf

TOKENS = PartitionSpec("ring")


def attend(query, visible, state, keys, values):
    """Folds the first `visible` keys of a block into the state of one query of one head."""
    score = lambda kv: (query @ kv[0] * len(query) ** -0.5, kv[1])
    options = dict(prologue=score, stop=visible, init=state, return_state=True)
    result, state = jf.reduce(jf.reducers.softmax_mean, (keys, values), **options)
    return result.mean, state


def attend_around_the_ring(queries, keys, values):
    """One device's part. Arrays are [tokens, heads, size]."""
    devices, here, block = lax.axis_size("ring"), lax.axis_index("ring"), len(queries)
    attend_all = jax.vmap(jax.vmap(attend, (0, None, 0, 1, 1)), (0, 0, 0, None, None))
    positions = here * block + jnp.arange(block)

    def hop(carry, owner):
        _, state, *held = carry
        result, state = attend_all(queries, positions + 1 - owner * block, state, *held)
        return (result, state, *lax.ppermute(held, "ring", [(n, (n + 1) % devices) for n in range(devices)])), None

    nothing_yet = attend_all(queries, positions, None, keys[:0], values[:0])
    owners = (here - jnp.arange(devices)) % devices
    return lax.scan(hop, (*nothing_yet, keys, values), owners)[0][0]


def with_gradients(attention):
    def run(*qkv):
        result, pull_back = jax.vjp(attention, *qkv)
        return result, *pull_back(jnp.cos(result))

    return jax.jit(run)


def compare(tokens):
    """The largest difference from JAX's unsplit attention, in this process's part of the values and gradients."""
    mesh = jax.make_mesh((jax.device_count(),), ("ring",))
    ring = jax.shard_map(attend_around_the_ring, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS)
    qkv = np.random.default_rng(0).standard_normal((3, tokens, 4, 32), np.float32)
    split = [jax.make_array_from_callback(x.shape, NamedSharding(mesh, TOKENS), x.__getitem__) for x in qkv]
    with jax.set_mesh(mesh):
        ours = with_gradients(ring)(*split)
    theirs = jax.device_get(with_gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True))(*qkv))
    return np.max(
        [abs(np.asarray(s.data) - b[s.index]).max() for a, b in zip(ours, theirs) for s in a.addressable_shards]
    )


def spawn(processes, tokens):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, __file__, f"--processes={processes}", f"--tokens={tokens}", f"--port={port}"]
    workers = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(processes)]
    return any([worker.wait() for worker in workers])


def main(tokens, processes, rank, port):
    if processes > 1 and rank is None:
        return spawn(processes, tokens)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(4 // processes, 1))
    if processes > 1:
        address = f"127.0.0.1:{port}"
        options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
        jax.distributed.initialize(address, processes, rank, initialization_timeout=60, **options)
    error = compare(tokens)
    print(f"process {jax.process_index()}, {jax.device_count()} devices: largest difference from JAX {error:.1e}")
    return not error < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=512, help="a multiple of the number of devices")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    sys.exit(main(**vars(parser.parse_args())))

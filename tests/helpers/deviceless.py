"""Compiles for a GPU with XLA's real GPU plugin, on a machine without a GPU."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

H100 = """
platform_name: "CUDA"
device_description_str: "H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
}
"""


@functools.cache
def gpu(major=9, minor=0, cores=132):
    """An H100, or a variant, that can be compiled for but not run on. Skips the test if the plugin is missing."""
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("XLA's CUDA plugin is not installed")
    config = H100.replace("major: 9", f"major: {major} minor: {minor}").replace("count: 132", f"count: {cores}")
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def lower_for(device, function, *arguments, **jit_options):
    """Lowers `function` for arguments of which only the shapes and dtypes matter."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arguments)
    return jax.jit(function, **jit_options).lower(*types)


def compile_for_h100(function, *arguments, **jit_options):
    return lower_for(gpu(), function, *arguments, **jit_options).compile()

"""The CUDA back end. `target` is its face, and `schedule` chooses the tiles that the emitter makes a kernel of.

`render` then takes that kernel through these stages:

1. `gathers`, `strips`, `products` and `prefetch` rewrite the tile IR, and `survey` states facts about it.
2. `layout` spreads axes over threads, `storage` places local buffers, and `barriers` follows from those.
3. `tiles`, `reductions`, `tensor_cores`, `memory` and `scalars` write source in the `dialect`, through `code`.

`toolchain` compiles the source, and `launch` makes the custom call. `devices` finds the target for the GPUs at hand.
"""

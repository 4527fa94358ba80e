"""The CUDA back end. `target` is its face; `strategies`, `profile` and `configs` make its candidates,
and `bounds` judges them by their `machine_code`.

`_pipeline/passes.py` lists its passes. `placement` is one, and draws on `layout`, `registers` and `storage`.
`render` writes the result with the typed builder in `code`, which records a `routine`. `toolchain` compiles that, by
having `llvm` replay it inside Numba-CUDA, and `launch` makes the custom call.
"""

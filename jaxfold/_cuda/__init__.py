"""The CUDA back end. `target` is its face; `strategies`, `profile` and `configs` are its model.

`_pipeline/passes.py` lists its passes. `placement` is one, and draws on `layout`, `registers` and `storage`.
`render` turns the result into code, `toolchain` compiles that, and `launch` makes the custom call.
"""

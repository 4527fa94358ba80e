"""Puts as many products on tensor cores as shared memory has room for."""

import dataclasses

from jaxfold._cuda import products, storage
from jaxfold._cuda.factors import Factor
from jaxfold._cuda.layout import Layout
from jaxfold._cuda.survey import Survey
from jaxfold._ir.nodes import Kernel


def use_tensor_cores(kernel: Kernel) -> Kernel:
    """Those with the largest factors are the first to do without, and then the limits say so. No ordered sum may."""
    chosen = products.choose(kernel)
    spare = sorted((node for node in chosen if not node.ordered), key=lambda node: chosen[node].elements)
    while not _fits(changed := products.rewritten(kernel, chosen)) and spare:
        del chosen[spare.pop()]
        kernel = dataclasses.replace(kernel, limits=dataclasses.replace(kernel.limits, tensor_cores=False))
    return changed


def _fits(kernel: Kernel) -> bool:
    if not products.uses_tensor_cores(kernel):
        return True
    others, most = {buffer for buffer in kernel.buffers if not isinstance(buffer, Factor)}, kernel.limits.shared_bytes
    layout = Layout(Survey(kernel), kernel.config.threads)
    return storage.placed(layout, others, most, kernel.wide).extent(shared=True) <= most

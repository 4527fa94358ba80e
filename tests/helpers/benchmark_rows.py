"""The benchmarks. Putting the checkout on the path would also hide an installed jaxfold behind its unbuilt sources."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location("benchmarks", Path(__file__).parents[2] / "benchmarks" / "__init__.py")
sys.modules.setdefault("benchmarks", importlib.util.module_from_spec(_spec))
ROWS = importlib.import_module("benchmarks.table").ROWS
bounds = importlib.import_module("benchmarks.bounds")
inner_loops = importlib.import_module("benchmarks.inner_loops")
without_data = importlib.import_module("benchmarks.case").without_data
sweep = importlib.import_module("benchmarks.sweep")

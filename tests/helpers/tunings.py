"""Tunings that are written by hand, and a way to see which schedule a compiled call got."""

import json
import re

import jax

import jaxfold as jf
from jaxfold._config.stored import Entry
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._pipeline.decide import TARGETS, operand_types


def default_schedule(function, *arguments):
    """Of the function's one call."""
    ((_, decision),) = jf.explain(function, *arguments).calls
    return decision.made.schedule


def tuning_for(schedule, function, *arguments):
    """For the function's one call. It has been through the file format."""
    (loop,) = (eqn.params["loop"] for eqn in jax.make_jaxpr(function)(*arguments).eqns if "loop" in eqn.params)
    device = TARGETS[jax.export.default_export_platform()](jax.devices()[0].client).device
    entry = Entry(loop.title, operand_types(loop), fingerprint(loop), device, 2.0, 1.0, schedule)
    return jf.Tuning.loads(jf.Tuning([entry]).dumps())


def edited(tuning, change):
    """`change` gets the JSON of the first entry."""
    document = json.loads(tuning.dumps())
    change(document["entries"][0])
    return jf.Tuning.loads(json.dumps(document))


def code_of(lowered):
    """The checksums of its custom calls."""
    return re.findall(r'checksum = "(\d+)"', lowered.as_text())

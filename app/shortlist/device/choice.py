"""From the name of a device to the device, for an Engine that has it to itself."""

import logging
from functools import partial
from importlib.util import find_spec
from typing import Literal

from shortlist.device.lane import Device, Lane
from shortlist_index.errors import DeviceError, InputError
from shortlist_index.vectors.backend import open_gpu

logger = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda"]


def named_device(name: DeviceName) -> Device | None:
    """None is the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"`device` takes auto, cpu or cuda, not {name!r}.")
    if name == "cpu" or (name == "auto" and not find_spec("cupy")):
        return None
    try:
        return partial(Lane, open_gpu())
    except DeviceError as error:
        if name == "cuda":
            raise
        logger.warning("Serving on the CPU. %s", error)
        return None

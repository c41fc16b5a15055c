"""Which variant a user gets: the same on every worker, and before and after a login."""

from collections.abc import Mapping
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from shortlist.config import Experiment, ResolvedRequest, Variant
from shortlist.journal.exposures import first_exposed
from shortlist.journal.journal import Journal
from shortlist.state.view import View


class Enrolment(NamedTuple):
    experiment: Experiment
    variant: Variant
    unit: str
    """The id that was hashed: the user's own, or an alias."""
    erased_position: int
    """Of that id's latest erasure, or 0."""


def variant_of(experiment: Experiment, unit: str) -> Variant:
    """Variants lie along a line in the file's order, so the last keeps its users as it widens."""
    point = xxh3_64_intdigest(f"{experiment.name}\0{unit}".encode()) / 2**64
    for variant in experiment.variants:
        if (point := point - variant.share) < 0:
            return variant
    return max(experiment.variants, key=lambda it: it.share)  # The shares' sum was rounded down.


def enrol(
    view: View, journal: Journal, requests: Mapping[int, ResolvedRequest]
) -> dict[int, Enrolment]:
    """For those requests of the View's latest batch that have a user and an experiment.

    Of a user's ids, the one that the experiment met first is hashed. If the log holds none, that
    is a visitor's: they may have been answered a moment ago, by a worker that has yet to log it.
    """
    running = view.config.running
    asking = {
        at: (running[request.scenario], view.users.identities(str(request.user)))
        for at, request in requests.items()
        if request.user is not None and request.scenario in running
    }
    joined = {it for _, ids in asking.values() if len(ids) > 1 for it in ids}
    met = first_exposed(journal, joined) if joined else {}
    enrolments = {}
    for at, (experiment, ids) in asking.items():
        unit = [*ids][-1]
        if len(ids) > 1:
            logged = [(met[experiment.name, it], it) for it in ids if (experiment.name, it) in met]
            unit = min(logged)[1] if logged else unit
        enrolments[at] = Enrolment(experiment, variant_of(experiment, unit), unit, ids[unit])
    return enrolments

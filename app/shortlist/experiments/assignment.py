"""The assignment of users to variants. It is the same on every worker, and across a login."""

from collections.abc import Mapping
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from shortlist.config import Experiment, ResolvedRequest, Variant
from shortlist.journal.exposures import first_exposed
from shortlist.journal.journal import Journal
from shortlist.state.view import View


class Enrolment(NamedTuple):
    """One user's place in an experiment."""

    experiment: Experiment
    variant: Variant
    unit: str
    """The id that was hashed: the user's own, or an alias."""
    erased_position: int
    """The journal position of that id's latest erasure, or 0."""


def variant_of(experiment: Experiment, unit: str) -> Variant:
    """Hash the id to a point in [0, 1), which the variants share out in the file's order.

    The last variant therefore keeps its users when its share grows.
    """
    point = xxh3_64_intdigest(f"{experiment.name}\0{unit}".encode()) / 2**64
    for variant in experiment.variants:
        if (point := point - variant.share) < 0:
            return variant
    return max(
        experiment.variants, key=lambda variant: variant.share
    )  # The shares' sum was rounded down.


def enrol(
    view: View, journal: Journal, requests: Mapping[int, ResolvedRequest]
) -> dict[int, Enrolment]:
    """Assign a variant to each request that has a user and a running experiment.

    For a user with aliases, the id that was exposed first is hashed. If none has been logged, an
    alias is hashed, since another worker may have just answered that visitor and not yet logged it.
    """
    running = view.config.running
    eligible = {
        index: (running[request.scenario], view.users.identities(str(request.user)))
        for index, request in requests.items()
        if request.user is not None and request.scenario in running
    }
    joined = {user_id for _, ids in eligible.values() if len(ids) > 1 for user_id in ids}
    exposed = first_exposed(journal, joined) if joined else {}
    enrolments = {}
    for index, (experiment, ids) in eligible.items():
        unit = [*ids][-1]
        if len(ids) > 1:
            logged = [
                (exposed[experiment.name, user_id], user_id)
                for user_id in ids
                if (experiment.name, user_id) in exposed
            ]
            unit = min(logged)[1] if logged else unit
        enrolments[index] = Enrolment(experiment, variant_of(experiment, unit), unit, ids[unit])
    return enrolments

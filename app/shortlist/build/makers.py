"""The three ways that a build comes by its model."""

from dataclasses import replace

from shortlist.build.assemble import Model
from shortlist.build.fitting import choose_holdout, fit_blend, holdout_after
from shortlist.build.publishing import Workshop
from shortlist.build.ranking import fit_ranker
from shortlist.build.training import learn, learn_more, new_to
from shortlist.build.written_vectors import model_of, with_written_vectors
from shortlist_index.errors import InputError
from shortlist_models.two_tower.options import TrainOptions


def trained(workshop: Workshop, options: TrainOptions, incremental: bool) -> Model:
    files, dataset, plan, _, live = workshop
    if not len(dataset.events):
        raise InputError("There are no events to learn from. Name a log, or post some to a server.")
    if not incremental:
        model = learn(files, dataset, choose_holdout(dataset, plan), options, plan)
        return replace(model, training=options)
    if live is None:
        raise InputError("--incremental goes on from the live release, and there is none.")
    model = learn_more(files, dataset, live, new_to(live, dataset), options, plan)
    return replace(model, training=live.metadata.training)


def imported(workshop: Workshop, model: Model, trained_until: int | None) -> Model:
    _, dataset, plan, snapshot, _ = workshop
    model = with_written_vectors(model, dataset, snapshot)
    if trained_until is None:
        return model
    holdout = holdout_after(dataset, plan, trained_until)
    model = fit_blend(dataset, holdout, model, plan)
    return model if model.ranker else fit_ranker(dataset, holdout, model, plan)


def reindexed(workshop: Workshop) -> Model:
    """The live model as it is, with every written item in the index."""
    assert workshop.live
    model = model_of(workshop.live, workshop.files)
    return with_written_vectors(model, workshop.dataset, workshop.snapshot)

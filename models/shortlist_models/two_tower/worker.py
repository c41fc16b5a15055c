"""The trainer's process: jobs come in on stdin; progress and the item vectors go to stdout.

With `--ranks` it is one of those that `torchrun` started, and all but rank 0 take its jobs.
"""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import IO, TYPE_CHECKING

from shortlist_index.arrays import Floats
from shortlist_index.errors import ShortlistError
from shortlist_models.two_tower.context import ContextFeatures
from shortlist_models.two_tower.launch import RANKS_FLAG, TrainingJob, own_rank, send
from shortlist_models.two_tower.options import Hyperparameters

if TYPE_CHECKING:
    from shortlist_models.two_tower.ranks import Ranks

Jobs = SimpleQueue[tuple[TrainingJob, Path] | None]

_MOST_REPORTS = 500
"""Of a warm start's progress. They must fit in the pipe, which is not read in the background."""


def lead(is_distributed: bool) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keep libraries' prints out of the pipe.
    jobs = Jobs()
    threading.Thread(target=_listen, args=[jobs], daemon=True).start()

    # PyTorch takes seconds to import, so the watch on the parent starts first.
    import torch._dynamo  # noqa: F401  # The first optimiser would load it, after the job has come.

    from shortlist_models.two_tower.ranks import Ranks

    ranks = Ranks.join() if is_distributed else Ranks()
    try:
        while message := jobs.get():
            reply = _train(*message, ranks, replies)
            del message  # The caller is about to hold the vectors too.
            send(reply, replies)
            del reply
        ranks.broadcast(None)
    except (BrokenPipeError, ShortlistError):
        os._exit(1)  # The parent or the other ranks are gone, and nobody is left to tell.
    os._exit(0)  # Python's own exit would wait for the thread that reads stdin.


def follow() -> None:
    from shortlist_models.two_tower.loop import fit
    from shortlist_models.two_tower.ranks import Ranks

    ranks = Ranks.join()
    try:
        for job in ranks.jobs():
            fit(job, lambda *_: None, ranks=ranks)
    except ShortlistError as error:
        print(f"Error on rank {ranks.rank}: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    os._exit(0)  # Python's own exit races with gloo's threads, which then abort the process.


def _train(
    job: TrainingJob, folder: Path, ranks: "Ranks", replies: IO[bytes]
) -> Floats | ShortlistError:
    from shortlist_models.two_tower.checkpoint import save_checkpoint
    from shortlist_models.two_tower.export import check_custom_tower, export_towers
    from shortlist_models.two_tower.loop import fit, initial_layout

    def report(done: int, total: int, loss: float) -> None:
        if not job.warm_start or (total - done) % (total // _MOST_REPORTS + 1) == 0:
            send((done, total, loss), replies)

    try:
        # A warm start that is not in time order is the final pass of a tower that was checked.
        if job.options.own_tower and (not job.warm_start or job.warm_start.in_time_order):
            known = initial_layout(job)
            has_context = bool(ContextFeatures(job.dataset, known.context).vocabulary.columns)
            length = Hyperparameters.history_length
            check_custom_tower(job.options.own_tower, known.dim, length, has_context)
        ranks.broadcast(job)
        model = fit(job, report, ranks=ranks)
        save_checkpoint(model, folder)
        vectors = model.items.all_vectors()
        export_towers(model, vectors, folder)
    except ShortlistError as error:
        return error
    return vectors


def _listen(jobs: Jobs) -> None:
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    except (EOFError, pickle.UnpicklingError):  # The pipe closes however the parent ends.
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    if RANKS_FLAG in sys.argv and own_rank():
        follow()
    else:
        lead(is_distributed=RANKS_FLAG in sys.argv)

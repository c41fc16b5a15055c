"""The trainer's process: a job comes in on stdin; progress and the item vectors go to stdout."""

import os
import pickle
import sys
import threading

from shortlist_index.errors import ShortlistError
from shortlist_models.training.launch import Step, send
from shortlist_models.training.recipe import Recipe


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keep libraries' prints out of the pipe.
    job, folder = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    # These take seconds to import, so the watch on the parent starts first.
    from shortlist_models.training.checkpoint import save_checkpoint
    from shortlist_models.training.export import export_towers
    from shortlist_models.training.loop import fit

    try:
        model = fit(job, lambda *step: send(Step(*step), replies), Recipe())
        save_checkpoint(model, folder)
        vectors = model.items.all_vectors()
        export_towers(model, vectors, folder)
        del job, model  # The caller is about to hold the vectors too.
        send(vectors, replies)
    except ShortlistError as error:
        send(error, replies)
    except BrokenPipeError:
        os._exit(1)  # The parent is gone, and nobody is left to tell.


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the pipe closes, however the parent ended.
    os._exit(1)


if __name__ == "__main__":
    main()

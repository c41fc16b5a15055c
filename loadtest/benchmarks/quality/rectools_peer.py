"""Train RecTools' SASRec for a fixed time, and print its first ten items for each user as it goes.

RecTools pins NumPy 1, so this runs in an environment of its own and imports nothing of ours. Its
arguments are a file of arrays, the seconds of training, and the model's settings as JSON.
"""

import json
import sys
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from rectools.dataset import Dataset
from rectools.models import SASRecModel

ANSWERS = 5
"""How many times it answers, at equal intervals. That time is not counted."""


def dataset_of(arrays: Any, is_kept: Any) -> Any:
    events = pd.DataFrame({"user_id": arrays["user"], "item_id": arrays["item"], "weight": 1})
    events["datetime"] = pd.to_datetime(events.index, unit="s")
    events = events[is_kept]
    tokens = pd.DataFrame({"id": arrays["owner"], "feature": "token", "value": arrays["token"]})
    tokens = tokens[tokens["id"].isin(events["item_id"])]
    if tokens.empty:
        return Dataset.construct(events)
    return Dataset.construct(events, item_features_df=tokens, cat_item_features=["token"])


def main(file: str, seconds: float, settings: dict[str, Any]) -> None:
    seed_everything(0, verbose=False)
    arrays = np.load(file)
    learned, known = dataset_of(arrays, arrays["is_learned"]), dataset_of(arrays, slice(None))
    started, answered = perf_counter(), 0

    def answer_if_due(trainer: Any, module: Any, *_: Any) -> None:
        nonlocal started, answered
        if (spent := perf_counter() - started) < seconds * (answered + 1) / ANSWERS:
            return
        model.is_fitted = True
        found = model.recommend(arrays["tested"], known, 10, True, on_unsupported_targets="ignore")
        lists = found.groupby("user_id")["item_id"].agg(list)
        items = [lists.get(user, [-1] * 10) for user in arrays["tested"]]
        print(json.dumps({"seconds": spent, "items": items}), flush=True)
        module.train()
        started, answered = perf_counter() - spent, answered + 1
        trainer.should_stop = answered == ANSWERS

    def trainer() -> Any:
        return Trainer(
            max_epochs=-1,
            callbacks=[LambdaCallback(on_train_batch_end=answer_if_due)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    model = SASRecModel(get_trainer_func=trainer, **settings)
    model.fit(learned)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), json.loads(sys.argv[3]))

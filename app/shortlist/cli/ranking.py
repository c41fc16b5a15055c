"""What `train` and `import` say of the ranker."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shortlist_models.ranker.model import RankerReport

_UNFITTED = {
    "no times": "No ranker was fitted: the log has impressions, but no times.",
    "too few": "No ranker was fitted: the held-out days have too few users, impressions or clicks.",
}


def describe_verdict(verdict: "RankerReport") -> str:
    if verdict.loss_saved is None:
        return _UNFITTED[verdict.outcome]
    saved = verdict.loss_saved
    figures = f"LogLoss {-saved.mean:+.4f} ±{saved.margin:.4f}"
    if verdict.gauc is not None:
        figures += f", GAUC {verdict.gauc:.3f} against {verdict.blend_gauc:.3f}"
    race = f"the blend on {verdict.impressions:,} held-out impressions ({figures})"
    if verdict.outcome == "used":
        return f"The ranker beat {race}. It is used wherever shortlist.toml sets `rank`."
    return f"The ranker did not beat {race}, so it is left out."

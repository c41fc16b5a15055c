"""The request path in plain Python and NumPy, one request at a time, as an oracle for the Engine.

    history and eligibility -> user tower -> sources -> blend -> backfill -> rank -> re-rank

It reads a release's stored arrays, and takes only the intents' weights from `shortlist.retrieval`.
It leaves out the journal, budgets, exploration, `following` and users' own sources.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnxruntime

from shortlist.retrieval.intents import INTENTS
from shortlist_index.text.fields import text_fields
from shortlist_models.counts.popularity import SortedScores, TrendCounts
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import weighed
from tests.oracle import matches
from tests.plain_search import plain_match

DEFAULT_SOURCES = ["ann", "related", "popular", "trending"]
SOURCES = [*DEFAULT_SOURCES, "fresh", "again", "basket", "content", "history"]
SOURCES_OF = {
    "next": DEFAULT_SOURCES,
    "repeats": [*DEFAULT_SOURCES, "history"],
    "similar": ["ann", "related", "basket", "content"],
    "together": ["ann", "related", "trending", "basket", "history"],
    "again": ["again"],
    "search": ["query"],
}
FIXED_WEIGHTS = {
    "ann.lead": 3.0,
    "related.lead": 1.5,
    "popular.share": 0.4,
    "trending.share": 0.3,
    "fresh.rank": 5.0,
    "again.rank": 5.0,
    "basket.lead": 3.0,
    "content.cosine": 2.0,
    "history.rank": 2.0,
    "query.coverage": 1.0,
}
REPEAT_FEATURES = """
    had latest days_since heaviest events quick_count slow_count visits recent_visits recent_months
    share_of_visits share_since_first item_repeat_rate user_repeat_share user_visits with_seeds
    user_had_seeds
""".split()  # noqa: SIM905
RELATIONS = ["after", "before", "with"]
POSITIVE_TYPES = {"view": 1, "click": 1, "cart": 3, "purchase": 5}
DAY = 86_400e6


@dataclass(frozen=True)
class Query:
    """A request with rows in place of ids. Lists of a user's items are oldest first."""

    request: dict
    intent: str
    history: list
    weights: list
    times: list
    seeds: list
    bought: list
    shown: list
    matching: set
    """The rows that pass the filter."""
    eligible: set
    sources: list
    depth: int
    rank_count: int
    vector: np.ndarray | None = None
    match: tuple = ({}, ())
    """As `plain_match` gives it."""

    @property
    def k(self):
        return self.request.get("k", 10)

    @property
    def recent(self):
        return self.seeds or self.history

    @property
    def is_about_seeds(self):
        return self.intent in ("similar", "together")

    @property
    def followed(self):
        """The history that the sources follow."""
        return [] if self.is_about_seeds else self.history

    @property
    def is_blended(self):
        return len(self.sources) > 1 or "sources" not in self.request

    @property
    def has_search(self):
        return self.vector is not None and "ann" in self.sources


class Event(NamedTuple):
    row: int
    type: str
    time: int
    weight: float


class Candidate(NamedTuple):
    row: int
    score: float
    sources: list


def best(scores, eligible, count):
    """The highest eligible entries of {row: score}. Ties keep their order."""
    rows = sorted((row for row in scores if row in eligible), key=lambda row: -scores[row])
    return {row: scores[row] for row in rows[:count]}


def by_score(candidates):
    return sorted(candidates, key=lambda candidate: -candidate.score)


def without(candidates, others):
    rows = {other.row for other in others}
    return [candidate for candidate in candidates if candidate.row not in rows]


def entries(lists, number):
    offsets, keys, values = lists
    span = slice(offsets[number], offsets[number + 1])
    return [*zip(keys[span].tolist(), values[span].tolist(), strict=True)]


def tiers_of(query, rows):
    ranks = [query.match[0].get(row, ()) for row in rows]
    return np.array([sorted({*ranks}).index(rank) for rank in ranks])


def share_of_top(values):
    return values / (values.max(initial=0) or 1)


def hundredth_and_spread(scores):
    """The hundredth of some descending scores, and how far the first is above it."""
    hundredth = scores[:100][-1]
    return hundredth, max(scores[0] - hundredth, 1e-3 * abs(scores[0]), 1e-30)


class PlainPipeline:
    def __init__(self, release):
        self.release, self.metadata = release, release.metadata
        self.items = release.items.table().to_pylist()
        self.text_fields = text_fields(release.items.fields)
        self.item_rows = {item["id"]: row for row, item in enumerate(self.items)}
        user_ids = release.users.table()["id"].to_pylist()
        self.user_rows = {user_id: row for row, user_id in enumerate(user_ids)}
        self.vectors = np.array(release.vectors, float)
        self.trending, self.priors = release.trending, release.priors
        if not self.metadata.clock.users_a_half_life:  # An older release's trends are recounted.
            offsets, *columns = release.histories
            users = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
            events = Events(users, *columns, self.metadata.event_types)
            counts = TrendCounts.of(weighed(events, {}), len(self.items))
            self.trending, self.priors = SortedScores.of(counts.trend), counts.priors
        self.tower = self.metadata.tower and self._session("user_tower.onnx")
        self.ranker = self.metadata.ranker and self._session("ranker.onnx")

    def _session(self, name):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.release.folder / name, options)

    def retrieve(self, request):
        """The page and its flags. `request` holds the keys of its scenario too."""
        query = self.decode(request)
        query = replace(query, vector=self.query_vector(query))
        candidates, scale = self.pre_rank(query)
        if query.rank_count and candidates:
            candidates, scale = self.rank(query, candidates), "probability"
        flags = []
        lacks_seed = request.get("intent") in ("similar", "together") and not query.seeds
        lacks_seed &= query.intent != "search"
        if lacks_seed or (query.vector is None and not query.recent):
            flags.append("cold_start")
        if len(query.eligible) < query.k:
            flags.append("exhausted")
        return self.rerank(query, candidates, scale), flags

    # History and eligibility

    def decode(self, request):
        events = self.events_of(request.get("user"))
        added, seeds = self.rows(request.get("history", [])), self.rows(request.get("seed", []))
        positives = [event for event in events if event.type in POSITIVE_TYPES]
        history = [event.row for event in positives] + added
        weights = [np.sqrt(POSITIVE_TYPES[event.type] * event.weight) for event in positives]
        weights += [np.mean(weights or 1)] * len(added)
        times = [event.time for event in positives] + [0] * len(added)
        hidden = {event.row for event in events if event.type == "dislike"}
        bought = [row for row, kind, *_ in events if kind == "purchase" and row not in hidden]
        shown = [event.row for event in events if event.type == "impression"]

        intent = request.get("intent", "similar" if "sources" not in request else "next")
        intent = "next" if intent in ("similar", "together") and not seeds else intent
        intent = "search" if "query" in request else intent
        exclude_seen = request.get("exclude_seen", intent in ("next", "similar"))
        if intent == "next" and exclude_seen is not True and "sources" not in request:
            intent = "repeats"
        sources = [name for name in SOURCES if name in request.get("sources", SOURCES_OF[intent])]
        sources += ["query"] if intent == "search" else []

        seen_types = POSITIVE_TYPES if exclude_seen is True else exclude_seen or []
        blocked = hidden | {event.row for event in events if event.type in seen_types}
        if "again" in sources:
            blocked -= {*bought}
        if exclude_seen is True:
            blocked |= {*added}
        blocked |= {*seeds, *self.rows(request.get("exclude", []))}
        matching, match = self.matching(request.get("filter", {})), Query.match
        if intent == "search":
            words = request["query"].split()
            match = plain_match(dict(enumerate(self.items)), self.text_fields, words)
            matching &= match[0].keys()

        k = request.get("k", 10)
        rank_count = request.get("rank", 0) if self.ranker and len(sources) > 1 else 0
        rank_count *= intent != "search"
        depth = max(k, rank_count)
        if request.keys() & {"boost", "cap", "diversity"}:
            depth = max(depth, 2 * k, 100)
        eligible = matching - blocked
        past = history, weights, times, seeds, bought, shown
        return Query(
            request, intent, *past, matching, eligible, sources, depth, rank_count, None, match
        )

    def rows(self, item_ids):
        return [self.item_rows[item_id] for item_id in item_ids if item_id in self.item_rows]

    def matching(self, filter):
        return {row for row, item in enumerate(self.items) if matches(item, filter)}

    def events_of(self, user_id):
        """A return takes back the user's latest purchase of its item, or else any positive."""
        if user_id not in self.user_rows:
            return []
        histories, user, events = self.release.histories, self.user_rows[user_id], []
        for event in range(histories.offsets[user], histories.offsets[user + 1]):
            row, kind = int(histories.item[event]), self.metadata.event_types[histories.type[event]]
            if kind != "return":
                events.append(Event(row, kind, histories.time[event], histories.weight[event]))
                continue
            positives = [
                (earlier_kind == "purchase", position)
                for position, (earlier_row, earlier_kind, *_) in enumerate(events)
                if earlier_row == row and earlier_kind in POSITIVE_TYPES
            ]
            if positives:
                del events[max(positives)[1]]
        return events

    # The user tower

    def query_vector(self, query):
        if "vector" in query.request:
            vector = np.array(query.request["vector"])
        elif query.followed and {"ann", "query"} & {*query.sources}:
            vector = self.embed(query.history, query.weights, query.seeds)
        elif query.seeds and not query.followed:
            vector = self.vectors[query.seeds].mean(axis=0)
        else:
            return None
        return vector / np.linalg.norm(vector) if self.metadata.metric == "cosine" else vector

    def embed(self, history, weights, seeds=()):
        """By the trained tower, or else as a mean in which an item's weight halves every 10."""
        length = self.metadata.tower.history_length if self.tower else 50
        weights = [*weights, *[np.mean(weights[-length:])] * len(seeds)][-length:]
        latest = [*history, *seeds][-length:]
        if not self.tower:
            decay = 0.5 ** (np.arange(len(latest))[::-1] / 10)
            return np.average(self.vectors[latest], 0, decay * weights)
        vectors = np.zeros((1, length, self.vectors.shape[1]), np.float32)
        mask = np.zeros((1, length), np.float32)
        vectors[0, -len(latest) :], mask[0, -len(latest) :] = self.vectors[latest], weights
        return self.tower.run(None, {"history_vectors": vectors, "history_mask": mask})[0][0]

    # The sources. Each proposes {row: score}, best first.

    def propose(self, query):
        least = 200 if query.intent == "again" else 100
        limit = max(query.depth, least) if query.is_blended else query.depth
        return {name: getattr(self, f"from_{name}")(query, limit) for name in query.sources}

    def from_ann(self, query, limit):
        if query.vector is None:
            return {}
        return best(dict(enumerate(self.vectors @ query.vector)), query.eligible, limit)

    def from_related(self, query, limit):
        return best(self.related_scores(query), query.eligible, limit)

    def from_popular(self, query, limit):
        return self.head(self.release.popular, query, 100 if query.has_search else limit)

    def from_trending(self, query, limit):
        return self.head(self.trending, query, 100 if query.has_search else limit)

    def from_fresh(self, query, limit):
        return self.head(self.release.fresh[self.metadata.fresh_fields[0]], query, limit)

    def from_again(self, query, limit):
        return self.most_frequent(query.bought, query, limit)

    def from_history(self, query, limit):
        return self.most_frequent(query.history, query, limit)

    def from_basket(self, query, limit):
        means = {row: sum(shares) for row, (shares, _) in self.basket_scores(query).items()}
        return best(means, query.eligible, limit)

    def from_content(self, query, limit):
        scores = defaultdict(float)
        for token, weight in self.mean_tfidf(query).items():
            for row, own in entries(self.release.content_index.postings, token):
                scores[row] += weight * own
        return best(scores, query.eligible, limit)

    def from_query(self, query, limit):
        """Whole tiers, until there are enough. A large last one gives only its likeliest."""
        ranks, rows = query.match[0], sorted(query.eligible)
        last = max(sorted(map(ranks.get, rows))[:limit], default=())
        tier = {row for row in rows if ranks[row] == last}
        if len(tier) > max(limit, 300):
            within = replace(query, matching=tier, eligible=tier)
            popular = [*self.head(self.release.popular, within, 1000, with_zeros=True)]
            tier &= {*query.history}
            tier |= {*popular[:limit], *self.head(self.trending, within, 100)}
            if query.vector is not None:
                tastes = dict(zip(popular, self.vectors[popular] @ query.vector, strict=True))
                tier |= {*best(tastes, tastes, 100)}
        rows = [row for row in rows if ranks[row] < last or row in tier]
        scores = np.log1p(self.release.popular.by_row[rows]) - 128 * tiers_of(query, rows)
        return best(dict(zip(rows, scores, strict=True)), query.eligible, len(rows))

    def most_frequent(self, rows, query, limit):
        scores = defaultdict(float)
        for age, row in enumerate(reversed(rows)):
            scores[row] += 0.5 ** (age / 100)
        return best(scores, query.eligible, limit)

    def basket_scores(self, query):
        """For each partner of the seeds or the latest items: its shares of a mean, and scores."""
        items, found = query.seeds or query.followed[-10:], defaultdict(lambda: ([], [0]))
        for item in items:
            for row, score in entries(self.release.baskets, item):
                found[row][0].append(score / len(items))
                found[row][1].append(score)
        return found

    def mean_tfidf(self, query):
        items, mean = query.recent[-10:], defaultdict(float)
        for item in items:
            for token, weight in entries(self.release.content_index.vectors, item):
                mean[token] += weight / len(items)
        return mean

    def head(self, stored, query, count, with_zeros=False):
        """The first eligible rows of a stored list."""
        # Ties stay in the list's order, but go by row when the filter is narrow.
        is_narrow = 4 * len(query.matching) ** 2 < count * len(self.items)
        rows = sorted(query.matching) if is_narrow else stored.rows.tolist()
        by_row = stored.by_row.tolist()
        scores = {row: by_row[row] for row in rows if by_row[row] or with_zeros}
        return best(scores, query.eligible, count)

    def neighbour_sums(self, query):
        """For each neighbour of the latest items: its scores, summed with two rates of decay."""
        is_shallow = query.has_search and not self.metadata.blends and not query.is_about_seeds
        most_items, most_neighbours = (5, 20) if is_shallow else (150, 50)
        latest = [(0, row, 1) for row in reversed(query.seeds)]
        past = [*zip(query.followed, query.weights, strict=False)][::-1]
        past = past[: max(most_items - len(latest), 0)]
        for age, (row, weight) in enumerate(past, start=1 if query.seeds else 0):
            latest.append((age, row, weight * len(past) / sum(weight for _, weight in past)))
        sums = defaultdict(Counter)
        for age, item, weight in latest:
            for number, relation in enumerate(RELATIONS):
                if age < 10 or relation == "with":
                    neighbours = entries(self.release.neighbours, 3 * item + number)
                    for row, score in neighbours[:most_neighbours]:
                        sums[row][f"quick_{relation}"] += weight * score / (1 + age) ** 2
                        sums[row][f"slow_{relation}"] += weight * score / (1 + age / 20)
        return sums

    def related_scores(self, query):
        weights = {"quick_after": 1, "quick_before": 0.4, "quick_with": 1, "slow_with": 2}
        return {
            row: sum(weight * sums[name] for name, weight in weights.items())
            for row, sums in self.neighbour_sums(query).items()
        }

    # The blend, and backfill

    def pre_rank(self, query):
        """The best `depth` candidates, and what their scores stand for."""
        proposals = self.propose(query)
        if not query.is_blended:
            (scores,) = proposals.values()
            scale = "similarity" if "ann" in proposals else "count"
        else:
            rows = [*dict.fromkeys(row for proposal in proposals.values() for row in proposal)]
            blended = self.blend(query, self.blend_features(query, proposals, rows))
            if query.intent == "search":
                blended = np.clip(blended, -32, 32) - 128 * tiers_of(query, rows)
            scores, scale = dict(zip(rows, blended, strict=True)), "log_odds"
        candidates = [
            Candidate(row, score, [name for name in proposals if row in proposals[name]])
            for row, score in best(scores, query.eligible, query.depth).items()
        ]
        return self.backfill(query, candidates), scale

    def blend_features(self, query, proposals, rows):
        """Every feature that a blend may weigh, by name, with a value for each row."""
        zeros = np.zeros(len(rows))
        features = {}

        similarity = lead = gap = zeros
        if searched := [*proposals.get("ann", {}).values()]:
            similarity = self.vectors[rows] @ query.vector
            hundredth, spread = hundredth_and_spread(searched)
            lead, gap = (similarity - hundredth) / spread, similarity - searched[0]
        features["ann.lead"] = lead / (1 - np.minimum(lead, 0))  # Never below -1.
        features["ann.score"] = similarity
        features["ann.gap"] = gap
        features["ann.like_latest"] = self.like_latest(query, rows)
        features["ann.like_content"] = zeros
        if query.recent and len(self.release.contents):
            contents = self.release.contents / 127  # Unit vectors, stored in 8 bits.
            features["ann.like_content"] = contents[rows] @ contents[query.recent[-5:]].mean(0)

        features |= self.attention(query, rows)

        related, sums = self.related_scores(query), self.neighbour_sums(query)
        features["related.lead"] = share_of_top(np.array([related.get(r, 0) for r in rows])) ** 0.5
        for relation in RELATIONS:
            for name in (f"quick_{relation}", f"slow_{relation}"):
                features[f"related.{name}"] = np.sqrt([sums[row][name] for row in rows])

        for name, stored in (("popular", self.release.popular), ("trending", self.trending)):
            features[f"{name}.share"] = share_of_top(stored.by_row)[rows] ** 0.5
            features[f"{name}.damped_share"] = share_of_top(stored.by_row)[rows] ** 0.25
        for column, name in enumerate(["trending.quick", "trending.slow", "fresh.first_event"]):
            features[name] = self.priors[rows, column]
        users = self.release.popular.by_row[query.recent[-10:]].sum()
        features["base.history"] = zeros + np.log1p(len(query.history))
        features["base.seeds"] = zeros + np.log1p(len(query.seeds))
        features["base.evidence"] = zeros + users / (users + 20)

        features["ann.taste"] = features["ann.relative_taste"] = zeros
        vector = query.vector
        if query.is_about_seeds:
            vector = self.embed(query.history, query.weights) if query.history else None
        if vector is not None and rows:
            taste = self.vectors[rows] @ vector
            relative = (taste - taste.mean()) / (taste.std() or 1)
            features["ann.taste"], features["ann.relative_taste"] = taste, relative.clip(-2, 2)

        partners = self.basket_scores(query)
        means = np.array([sum(partners[row][0]) for row in rows])
        features["basket.lead"], features["basket.mean"] = share_of_top(means) ** 0.5, means**0.5
        features["basket.best"] = np.sqrt([max(partners[row][1]) for row in rows])

        wanted, tfidf = self.mean_tfidf(query), self.release.content_index.vectors
        cosines = [sum(wanted[key] * value for key, value in entries(tfidf, row)) for row in rows]
        features["content.cosine"] = np.array(cosines)
        features["content.near_match"] = cubes = np.power(cosines, 3)
        features["content.when_unknown"] = cubes * (1 - features["base.evidence"])

        repeats = self.repeat_features(query)
        for name in REPEAT_FEATURES:
            features[f"history.{name}"] = np.array([repeats[row][name] for row in rows])

        typed, titles = query.request.get("query", " "), (self.items[row] for row in rows)
        lengths = [len((item[self.text_fields[0]] or "").encode()) for item in titles]
        features["query.coverage"] = np.log(len(typed) / np.maximum(lengths, len(typed)))
        features["query.as_typed"] = np.array([row in query.match[1] for row in rows])
        features["query.tier"] = tiers_of(query, rows)

        for name, proposal in proposals.items():
            earliness = {row: 1 / (1 + position / 10) for position, row in enumerate(proposal)}
            scores = np.array([proposal.get(row, 0) for row in rows])
            features[f"{name}.rank"] = np.array([earliness.get(row, 0) for row in rows])
            features[f"{name}.scaled_score"] = np.sign(scores) * share_of_top(np.abs(scores))
        return features

    def attention(self, query, rows):
        """Each head's sum over the latest items, in each space."""
        spaces = {
            "ann.vector": (self.vectors, 16),
            "ann.content": (self.release.contents / 127, 16),
            "content.tfidf": (self.dense_tfidf, 128),
        }
        features = {}
        for space, (table, count) in spaces.items():
            usual = np.mean(query.weights[-count:] or 1)
            weights = np.array([*query.weights, *[usual] * len(query.seeds)][::-1][:count])
            items = [*query.history, *query.seeds][::-1][:count]
            similarities = np.zeros((len(rows), len(items)))
            if len(table):
                similarities = (table[rows] @ table[items].T).clip(0)
            for head, power, decay in (("overall", 1, 0), ("recent", 2, 1.5), ("closest", 4, 0.3)):
                by_item = (
                    weights
                    / (weights.mean() if items else 1)
                    / np.arange(1, len(items) + 1) ** decay
                )
                features[f"{space}_{head}"] = (similarities**power @ by_item) ** (1 / power)
            features[f"{space}_overall"] /= max(len(items), 1)
        return features

    @cached_property
    def dense_tfidf(self):
        offsets, tokens, weights = self.release.content_index.vectors
        table = np.zeros((max(len(offsets) - 1, 0), tokens.max(initial=0) + 1))
        table[np.repeat(np.arange(len(table)), np.diff(offsets)), tokens] = weights
        return table

    def like_latest(self, query, rows):
        if not query.recent:
            return np.zeros(len(rows))
        return self.vectors[rows] @ self.vectors[query.recent[-1]]

    def repeat_features(self, query):
        """By row and name. Instants, visits and days are counted back from the latest event."""
        if not query.history:
            return defaultdict(Counter)
        now, given = max(query.times), np.array(query.times[::-1])
        rows, times = np.array(query.history[::-1]), np.where(given, given, now)
        pauses = -np.diff(times, prepend=now)
        instants = np.cumsum((pauses != 0) | (given == 0))
        instants, visits = instants - instants[0], np.cumsum(pauses > DAY / 48)
        days = (now - times[visits.searchsorted(visits)]) / DAY
        seed_visits = [visit for seed in {*query.seeds} for visit in {*visits[rows == seed]}]
        of_user = Counter(
            user_repeat_share=(len(rows) - len({*rows})) / (len(rows) + 1),
            user_visits=np.log1p(visits[-1]),
            user_had_seeds=len({*query.seeds} & {*rows}) / max(len(query.seeds), 1),
        )
        features, rates = defaultdict(of_user.copy), self.release.repeat_rates
        for row in {*query.history}:
            own = rows == row
            own_visits, firsts = np.unique(visits[own], return_index=True)
            features[row].update(
                had=1,
                latest=1 / (1 + instants[own][0]),
                days_since=np.log1p(days[own][0]),
                heaviest=np.array(query.weights[::-1])[own].max(),
                events=own.sum() ** 0.25 - 1,
                quick_count=(0.6 ** instants[own]).sum(),
                slow_count=(0.95 ** instants[own]).sum() ** 0.25 - 1,
                visits=len(own_visits) ** 0.25 - 1,
                recent_visits=(0.7**own_visits).sum(),
                recent_months=(0.5 ** (days[own][firsts] / 60)).sum() ** 0.25 - 1,
                share_of_visits=len(own_visits) / (visits[-1] + 2),
                share_since_first=(len(own_visits) - 1) / (own_visits[-1] + 1),
                item_repeat_rate=rates[row] if len(rates) else 0,
                with_seeds=np.isin(seed_visits, own_visits).sum() / (len(seed_visits) + 1),
            )
        return features

    def learned_blend(self, query):
        """One is fitted on its intent's sources, with the vector of its subject."""
        is_usual = query.sources == SOURCES_OF[query.intent] and "vector" not in query.request
        has_subject = query.history or query.is_about_seeds
        return self.metadata.blends.get(query.intent) if is_usual and has_subject else None

    def blend(self, query, features):
        def weighted_sum(weights):
            return sum(weights[name] * features[name] for name in weights)

        def of_parts(weights, parts):
            return {name: weights[name] for name in weights if name.split(".")[0] in parts}

        intent = INTENTS[query.intent]
        parts = {*SOURCES, "query"} - {*intent.sources} | {*query.sources}
        tilt = weighted_sum(of_parts(intent.tilt, parts))
        if not (model := self.learned_blend(query)):
            fixed = of_parts(FIXED_WEIGHTS, query.sources) | of_parts(intent.fixed_weights, parts)
            return weighted_sum(fixed) + tilt
        inputs = np.stack([features[name] for name in model.features], axis=1)
        if query.intent == "repeats":
            is_overrated = [
                name.startswith(("ann.", "related.", "content.")) for name in model.features
            ]
            inputs[np.ix_(features["history.had"] > 0, is_overrated)] = 0
        hidden = np.reshape(model.hidden, (-1, len(model.features)))
        units = np.maximum(inputs @ hidden.T + model.bias, 0)
        return inputs @ model.linear + units @ model.output + tilt

    def backfill(self, query, candidates):
        """Popular items follow, at a score that keeps the order."""
        if query.sources in (["again"], ["history"], ["query"]):
            return candidates
        count = min(query.depth, len(query.eligible))
        score = min([0, *(candidate.score for candidate in candidates)])
        popular = self.head(self.release.popular, query, count, with_zeros=True)
        spare = [Candidate(row, score, ["fill"]) for row in popular]
        return (candidates + without(spare, candidates))[:count]

    # The ranker

    def rank(self, query, candidates):
        """The leaders go by their probability of a click, and the rest follow in their order."""
        leaders, rest = candidates[: query.rank_count], candidates[query.rank_count :]
        of_candidates, of_user = self.ranker_features(query, leaders)
        inputs = {
            "candidate_features": np.float32([np.stack([*of_candidates.values()], axis=1)]),
            "user_features": np.float32([[*of_user.values()]]),
        }
        probabilities = self.ranker.run(None, inputs)[0].ravel().tolist()
        ranked = by_score(
            leader._replace(score=probability)
            for leader, probability in zip(leaders, probabilities, strict=True)
        )
        return ranked + [
            other._replace(score=ranked[-1].score * np.exp(other.score - leaders[-1].score))
            for other in rest
        ]

    def ranker_features(self, query, candidates):
        """Those of each candidate and those of the user, by name, in the order of the inputs."""
        rows = [candidate.row for candidate in candidates]
        blended = np.array([candidate.score for candidate in candidates])
        zeros = np.zeros(len(rows))
        similarity = zeros if query.vector is None else self.vectors[rows] @ query.vector
        searched = [*self.from_ann(query, 100).values()] if query.has_search else []
        related = self.related_scores(query) if "related" in query.sources else {}
        shown, clicks = self.release.impressions
        if not len(shown):
            shown = clicks = np.zeros(len(self.items))
        click_rate = (clicks.sum() + 1) / (shown.sum() + 50)
        of_candidates = {
            "blend.score": blended,
            "blend.gap": blended - blended[0],
            "ann.score": similarity,
            "ann.lead": similarity - searched[-1] if searched else zeros,
            "related.score": np.sqrt([related.get(row, 0) for row in rows]),
            "cross.like_latest": self.like_latest(query, rows),
            "cross.shown": np.log1p([query.shown.count(row) for row in rows]),
            "cross.taken": np.log1p([query.history.count(row) for row in rows]),
            "item.popularity": np.log1p(self.release.popular.by_row[rows]),
            "item.trend": share_of_top(self.trending.by_row)[rows] ** 0.5,
            "item.shown": np.log1p(shown[rows]),
            "item.click_rate": np.log((3 + clicks[rows]) / (3 + click_rate * shown[rows])),
        }
        lengths = {"user.history": len(query.history), "user.shown": len(query.shown)}
        return of_candidates, {name: np.log1p(length) for name, length in lengths.items()}

    # Re-ranking: boost, pin, cap and diversity

    def rerank(self, query, candidates, scale):
        candidates = self.boost(query, candidates, scale)
        pins = self.pins(query, candidates)
        page = self.select(query, [*pins.values()], candidates)

        # While caps leave the page short, the sources are asked for the items that still fit.
        latest = candidates
        for _ in range(16 if len(candidates) < len(query.eligible) else 0):
            if len(page) == query.k or len(latest) < query.depth:
                break
            full = self.full_labels(query, page)
            fitting = {row for row in query.matching if not self.labels(query, row) & full}
            eligible = (query.eligible & fitting) - {placed.row for placed in page}
            deeper = replace(query, matching=fitting, eligible=eligible)
            latest, floor = self.boost(query, *self.pre_rank(deeper)), candidates[-1].score
            latest = [
                more._replace(score=floor if scale == "probability" else min(more.score, floor))
                for more in latest
            ]
            page = self.select(query, page, latest)

        page = (page + without(candidates, page))[len(pins) : query.k]  # Over a cap, if need be.
        for position, pin in pins.items():
            page.insert(position - 1, pin)
        return page

    def boost(self, query, candidates, scale):
        """Multiply the odds of the items that match, and sort again."""
        boosted, scores = [], [candidate.score for candidate in candidates]
        for row, score, sources in candidates:
            boosts = query.request.get("boost", [])
            by = np.prod(
                [rule["by"] for rule in boosts if matches(self.items[row], rule["filter"])]
            )
            if scale == "log_odds":
                score += np.log(by)
            elif scale == "probability":
                score = score * by / (score * by + 1 - score)
            elif scale == "similarity":  # In the fixed blend, the spread is worth 3 in log-odds.
                score += np.log(by) * hundredth_and_spread(scores)[1] / 3
            else:
                score *= by
            # Counts of zero stay zero, but still pass one another.
            tie_break = by if scale == "count" else 1
            boosted.append((score, tie_break, Candidate(row, score, sources)))
        boosted.sort(key=lambda entry: entry[:2], reverse=True)
        return [candidate for _, _, candidate in boosted]

    def pins(self, query, candidates):
        """By position, the pins that are eligible. They score as the best candidate does."""
        score = candidates[0].score if candidates else 0
        return {
            pin["position"]: Candidate(self.item_rows[pin["id"]], score, ["pin"])
            for pin in sorted(query.request.get("pin", []), key=lambda pin: pin["position"])
            if pin["position"] <= query.k and self.item_rows.get(pin["id"]) in query.eligible
        }

    def select(self, query, page, candidates):
        """Extend the page greedily, within the caps, by maximal marginal relevance."""
        page, candidates = [*page], without(candidates, page)
        if not candidates:
            return page
        rows = [candidate.row for candidate in candidates]
        relevance = share_of_top(np.array([c.score - candidates[-1].score for c in candidates]))
        labels = [self.labels(query, row) for row in rows]
        units = self.vectors / np.linalg.norm(self.vectors, axis=1, keepdims=True)
        remaining = range(len(candidates))
        while len(page) < query.k:
            full = self.full_labels(query, page)
            if not (remaining := [index for index in remaining if not labels[index] & full]):
                break
            gain = relevance
            if (diversity := query.request.get("diversity", 0)) and len(page) < 100:
                cosines = units[rows] @ units[[placed.row for placed in page]].T
                gain = (1 - diversity) * relevance - diversity * cosines.max(axis=1, initial=0)
            page.append(candidates[remaining.pop(gain[remaining].argmax())])
        return page

    def labels(self, query, row):
        """An item's (attribute, value) pairs that caps count. A list gives one for each value."""
        labels = set()
        for name in query.request.get("cap", {}):
            cell = self.items[row][name]
            values = cell if isinstance(cell, list) else [cell]
            labels |= {(name, value) for value in values if value is not None}
        return labels

    def full_labels(self, query, page):
        uses = Counter(label for placed in page for label in self.labels(query, placed.row))
        return {label for label, count in uses.items() if count >= query.request["cap"][label[0]]}

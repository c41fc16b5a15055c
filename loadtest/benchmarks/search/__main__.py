"""Search alone, on one thread: Shortlist beside hnswlib, Faiss and ScaNN, at the same recall."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import faiss
import typer

from benchmarks.harness import workload
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.search import datasets
from benchmarks.search.datasets import KS, UNFILTERED, WIDE_AND_FAR, Case, SearchSet
from benchmarks.search.ours import Ours
from benchmarks.search.peers import Peer, open_peers
from benchmarks.search.timing import (
    Timed,
    TunedMethod,
    fastest,
    timed,
    trial_microseconds,
    tune_peers,
)
from shortlist_index.errors import InputError

UNFILTERED_COLUMNS = ("k", "side", "setting", "µs (recall)", "Shortlist's lead")
FILTERED_COLUMNS = (
    *("k", "filter", "Shortlist, µs (recall)", "first use, µs"),
    *("one Faiss strategy", "lead", "Faiss tuned for the filter", "lead"),
)

TunedCases = Sequence[tuple[Case, Sequence[TunedMethod]]]
"""Cases, each with the peers' tuned methods."""


def time_ours(ours: Ours, case: Case, data: SearchSet) -> Timed:
    """Recall and the count are checked on every test query, however few a timed pass makes."""
    search = ours.searcher(case)
    answers = [ours.order[search(query)] for query in case.test.queries]
    if any(len(set(rows)) != case.test.length or not case.mask[rows].all() for rows in answers):
        raise InputError(f"Under the filter {case.name}, an answer is not min(k, eligible) items.")
    microseconds = timed(search, case.test, data.vectors).microseconds
    return Timed(microseconds, case.test.recall(data.vectors, answers))


def shown(result: Timed) -> str:
    return f"{result.microseconds:,.0f} ({result.recall:.3f})"


def beside(ours: Timed, entry: TunedMethod, case: Case, data: SearchSet) -> tuple[str, str]:
    theirs = timed(entry.searcher(), case.test, data.vectors)
    return shown(theirs), f"{theirs.microseconds / ours.microseconds:.1f}x"


def unfiltered_rows(
    data: SearchSet, sides: Mapping[str, Ours], peers: Mapping[str, Peer], tuned_cases: TunedCases
) -> Iterator[list[str]]:
    for case, tuned in tuned_cases:
        k = f"{case.k:,}"
        results = {name: time_ours(ours, case, data) for name, ours in sides.items()}
        for name, result in results.items():
            yield [k, f"Shortlist, {name}", sides[name].settings.kind, shown(result), ""]
        for name, peer in peers.items():
            reaching = [choice for choice in tuned if choice.peer == name]
            method = next(peer(case))
            entry = fastest(reaching, case) if reaching else TunedMethod(name, method, method.most)
            setting = str(entry) if reaching else f"{entry}: gave up"
            yield [k, name, setting, *beside(results["auto"], entry, case, data)]


def single_strategy(tuned_cases: TunedCases) -> list[TunedMethod]:
    """The single method and effort that reaches the recall under all filters in the least time.

    The wide, far filters are left out of that choice, since they could only make it slower.
    """
    methods = [
        {(entry.peer, entry.method.label): entry for entry in tuned} for _, tuned in tuned_cases
    ]
    judged = [index for index, (case, _) in enumerate(tuned_cases) if case.name not in WIDE_AND_FAR]
    strategies = []
    for key in methods[0]:
        if all(key in choices for choices in methods):
            effort = max(methods[index][key].effort for index in judged)
            strategies.append([choices[key]._replace(effort=effort) for choices in methods])

    def total_microseconds(strategy: list[TunedMethod]) -> float:
        return sum(trial_microseconds(strategy[index], tuned_cases[index][0]) for index in judged)

    return min(strategies, key=total_microseconds)


def filtered_rows(
    data: SearchSet, ours: Ours, tuned_cases: TunedCases, single: Sequence[TunedMethod]
) -> Iterator[list[str]]:
    for (case, tuned), entry in zip(tuned_cases, single, strict=True):
        result, best = time_ours(ours, case, data), fastest(tuned, case)
        time, lead = beside(result, best, case, data)
        yield [
            *(f"{case.k:,}", case.name, shown(result), f"{ours.first_use_microseconds(case):,.0f}"),
            *beside(result, entry, case, data),
            *(f"{time}, {best.peer.removeprefix('Faiss ')}", lead),
        ]


def benchmark(data: SearchSet, reuse: bool) -> None:
    say(f"Preparing {data.name}")
    cases, peers = data.cases(), open_peers(data)
    sides = {"auto": Ours(data, "auto", reuse)}
    if sides["auto"].settings.kind == "exact":
        sides["ivf-sq"] = Ours(data, "ivf-sq", reuse)
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    tuned_cases = [(case, tune_peers(data, peers, case)) for case in cases]

    say(f"Timing {data.name}")
    print(f"{data.name}: {len(data.vectors):,} x {data.vectors.shape[1]}, one thread.\n")
    unfiltered = [pair for pair in tuned_cases if pair[0].name == UNFILTERED]
    print_table(UNFILTERED_COLUMNS, unfiltered_rows(data, sides, peers, unfiltered))
    rows: list[list[str]] = []
    print()
    for k in KS:
        filtered = [pair for pair in tuned_cases if pair[0].name != UNFILTERED and pair[0].k == k]
        single = single_strategy(filtered)
        rows += filtered_rows(data, sides["auto"], filtered, single)
        print(f"The one Faiss strategy at k = {k:,} is {single[0].peer}: {single[0]}.")
    print()
    print_table(FILTERED_COLUMNS, rows)
    print(flush=True)
    faiss.omp_set_num_threads(threads)


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads and indexes.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=10_000, help="Size of the workload.")] = 1_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    vectors: Annotated[
        Path | None, typer.Option(exists=True, help="Search this .npy file instead, by cosine.")
    ] = None,
    release: Annotated[
        Path | None, typer.Option(exists=True, help="Search this trained release instead.")
    ] = None,
    reuse: Annotated[bool, typer.Option("--reuse", help="Keep Shortlist's last index.")] = False,
) -> None:
    """Race Shortlist's search against its peers, with and without filters."""
    if vectors:
        benchmark(datasets.of_vectors(vectors, data), reuse)
    if release:
        benchmark(datasets.of_release(release, data), reuse)
    if not vectors and not release:
        benchmark(datasets.of_workload(workload.cached(data, items, seed)), reuse)


if __name__ == "__main__":
    run_benchmark(main)

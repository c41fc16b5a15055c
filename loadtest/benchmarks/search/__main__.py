"""Search alone, on one thread: Shortlist beside the best libraries, at the same recall."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import faiss
import typer

from benchmarks.harness import workload
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.search import datasets
from benchmarks.search.datasets import UNFILTERED, Case, SearchSet
from benchmarks.search.ours import Ours
from benchmarks.search.peers import COPY_OF_ROWS, Peer, open_peers
from benchmarks.search.timing import Timed, TunedMethod, fastest, timed, tune_peers
from shortlist_index.errors import InputError
from shortlist_index.search.packed_filters import MOST_ROWS

UNFILTERED_COLUMNS = ("k", "side", "setting", "µs (recall)", "Shortlist's lead")
FILTERED_COLUMNS = (
    *("k", "filter", "Shortlist, µs (recall)", "first use, µs"),
    *("Faiss on a copy of the rows", "lead", "Faiss tuned for the filter", "lead"),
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


def filtered_rows(data: SearchSet, ours: Ours, tuned_cases: TunedCases) -> Iterator[list[str]]:
    for case, tuned in tuned_cases:
        result, best = time_ours(ours, case, data), fastest(tuned, case)
        copy = next(entry for entry in tuned if entry.peer == COPY_OF_ROWS)
        time, lead = beside(result, best, case, data)
        yield [
            *(f"{case.k:,}", case.name, shown(result), f"{ours.first_use_microseconds(case):,.0f}"),
            *beside(result, copy, case, data),
            *(f"{time}, {best.peer.removeprefix('Faiss ')}", lead),
        ]


def benchmark(data: SearchSet, reuse: bool, left_out: Collection[str]) -> None:
    say(f"Preparing {data.name}")
    cases, peers = data.cases(), open_peers(data, left_out)
    sides = {"auto": Ours(data, "auto", reuse)}
    if len(data.vectors) <= MOST_ROWS:
        sides["exact"] = Ours(data, "exact", reuse)
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    tuned_cases = [(case, tune_peers(data, peers, case)) for case in cases]

    say(f"Timing {data.name}")
    print(f"{data.name}: {len(data.vectors):,} x {data.vectors.shape[1]}, one thread.\n")
    unfiltered = [pair for pair in tuned_cases if pair[0].name == UNFILTERED]
    print_table(UNFILTERED_COLUMNS, unfiltered_rows(data, sides, peers, unfiltered))
    print()
    filtered = sorted((pair for pair in tuned_cases if pair[0].filter), key=lambda pair: pair[0].k)
    print_table(FILTERED_COLUMNS, filtered_rows(data, sides["auto"], filtered))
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
    without: Annotated[list[str] | None, typer.Option(help="Leave out a peer, by name.")] = None,
) -> None:
    """Race Shortlist's search against its peers, with and without filters."""
    left_out = without or []
    if vectors:
        benchmark(datasets.of_vectors(vectors, data), reuse, left_out)
    if release:
        benchmark(datasets.of_release(release, data), reuse, left_out)
    if not vectors and not release:
        benchmark(datasets.of_workload(workload.cached(data, items, seed)), reuse, left_out)


if __name__ == "__main__":
    run_benchmark(main)

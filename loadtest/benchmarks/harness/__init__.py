"""What the benchmarks share: a workload, processes, clients and output."""

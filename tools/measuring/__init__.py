"""The measurements that `lowering bench` and the benchmarks share."""

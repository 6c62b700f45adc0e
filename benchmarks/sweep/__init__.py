"""The parts of benchmarks.families."""

"""The benchmark. docs/reference/performance.md gives its method; `python -m bench --help` its options."""

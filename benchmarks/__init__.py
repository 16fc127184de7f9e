"""The optimizer's step against its peers: `python -m benchmarks --help`."""

"""`muon-dist compare [CONFIG.yaml] [--any.key VALUE ...]`"""

from muon_dist.cli.arguments import load_config, new_parser
from muon_dist.dit.compare import compare
from muon_dist.dit.job import launch


def main(argv: list[str]) -> int:
    config, _ = load_config(argv, new_parser("compare"))
    return launch(compare, config)

"""`muon-dist train [CONFIG.yaml] [--any.key VALUE ...]`"""

from muon_dist.cli.arguments import load_config, new_parser
from muon_dist.dit.job import launch
from muon_dist.dit.train import train


def main(argv: list[str]) -> int:
    config, _ = load_config(argv, new_parser("train"))
    return launch(train, config)

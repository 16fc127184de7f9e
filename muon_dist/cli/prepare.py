"""`muon-dist prepare MESH_DIR --out DIR`"""

from pathlib import Path

from muon_dist.cli.arguments import new_parser, parse
from muon_dist.dit.data import prepare


def main(argv: list[str]) -> int:
    parser = new_parser("prepare")
    parser.add_argument("mesh_dir", help="a folder of meshes, searched at any depth")
    parser.add_argument("--out", required=True, help="the folder to write, for `train --data`")
    parser.add_function_arguments(prepare, skip={"mesh_dir", "out"})
    options = parse(parser, argv).as_dict()
    prepare(Path(options.pop("mesh_dir")), Path(options.pop("out")), **options)
    return 0

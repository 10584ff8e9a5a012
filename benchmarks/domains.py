"""The everyday multi-domain recipes on PACS, each against its pooled twin."""

from pathlib import Path

from measuring import table
from seeds import USUAL_AUGMENTATIONS, cell, pacs_data, parser_for, train_rows

NO_CONSTRAINTS = ("constraints.domain_adversary=false", "constraints.mutual_information=false")
UNALIGNED = "data.align_domains=false"


def main() -> None:
    parser = parser_for(__doc__, "runs/domains")
    parser.add_argument("pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    arguments = parser.parse_args()

    common, rows = [*pacs_data(arguments.pacs), "train.steps=500"], {}
    for recipe, views in {"rotnet_mi": (), "aet_mi": (), "byol_mi": USUAL_AUGMENTATIONS}.items():
        rows[f"{recipe}, pooled"] = [recipe, *common, *views, *NO_CONSTRAINTS]
        rows[recipe] = [recipe, *common, *views]
    rows["simclr_domains, pooled"] = ["simclr_domains", *common, UNALIGNED]
    rows["simclr_domains"] = ["simclr_domains", *common]
    keys = ("knn.top1", "knn.across_domains")
    lines = [[name, *(cell(seeds, key) for key in keys)] for name, seeds in train_rows(rows, arguments).items()]
    print(table(["top-1", "kNN", "across domains"], lines))


if __name__ == "__main__":
    main()

"""RotNet on the AlexNet of Feng, Xu and Tao, at a reduced scale: pooled, and with both constraints."""

from pathlib import Path

from measuring import table
from seeds import cell, pacs_data, parser_for, train_rows


def main() -> None:
    parser = parser_for(__doc__, "runs/pacs")
    parser.add_argument("pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    parser.add_argument("--size", type=int, default=64)
    arguments = parser.parse_args()

    common = [*pacs_data(arguments.pacs), "train.steps=500", "train.batch_size=64"]
    common += [f"views.size={arguments.size}", f"encoder.args.grid={max((arguments.size - 31) // 32, 1)}"]
    common += ["optimizer.lr=0.05", "schedule.name=cosine"]  # The paper's 0.01 is for far longer runs.
    terms = ["constraints.domain_adversary.hidden_dim=64", "constraints.mutual_information.hidden_dim=128"]
    rows = {"pooled": ["pacs/rotnet", *common], "both constraints": ["pacs/rotnet", *common, *terms]}
    keys = ("svm.layers.conv5.top1", "svm.layers.fc7.top1")
    lines = [[name, *(cell(seeds, key) for key in keys)] for name, seeds in train_rows(rows, arguments).items()]
    print(table(["SVM, mean over domains", "conv5", "fc7"], lines))


if __name__ == "__main__":
    main()

"""Two ranks of one thread against one, on the same steps of the default model."""

import tempfile

from turns import in_turns, ours, parser_for, print_ratios, sample


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(threads=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train = sample(options.data / "train.jsonl", 1, scratch)
        settings = [f"data.train={train}", f"device={options.device}", "train.max_steps=22", "train.report=false"]
        contenders = {"one rank": ours(*settings), "two ranks": ours(*settings, processes=2)}
        print_ratios(in_turns(contenders, options.rounds, options.threads), [("two ranks", "one rank")])


if __name__ == "__main__":
    main()

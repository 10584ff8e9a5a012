"""`accelerate launch -m ssltk.run RECIPE [key=value ...]`, which is `ssltk train`."""

import sys

from ssltk.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

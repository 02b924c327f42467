"""accelerate launch train.py --config cait_s24.yaml [--key=value ...]"""

import sys

from normzoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

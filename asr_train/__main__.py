"""Trains a recogniser: accelerate launch -m asr_train +exp=NAME key=value ..."""

from asr_train.cli.main import train_main

if __name__ == "__main__":
    train_main()

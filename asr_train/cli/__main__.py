"""`asr-train` as a module, for launchers: accelerate launch -m asr_train.cli evaluate MODEL DATA"""

from asr_train.cli.main import main

if __name__ == "__main__":
    main()

"""Train the head on a frozen backbone: python train_stage1.py DATA --run DIR [--lr-find | --sanity]"""

from pipeline.cli import main, stage1_app

if __name__ == "__main__":
    main(stage1_app)

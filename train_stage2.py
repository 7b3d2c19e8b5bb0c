"""Fine-tune the backbone's top: python train_stage2.py [DATA] --run DIR [--lr-find] [--stage 2|3]"""

from pipeline.cli import main, stage2_app

if __name__ == "__main__":
    main(stage2_app)

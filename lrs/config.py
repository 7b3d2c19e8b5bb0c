"""Constants for people's own scripts. stagefit's runs are set in configs/."""

BATCH_SIZE = 64
STEP_SIZE = 8  # epochs per half cycle
CLR_METHOD = "triangular"
MIN_LR = 1e-5
MAX_LR = 1e-2
NUM_EPOCHS = 48

"""The search's constants, each with its reason. None changes the floor, which `evaluation/drop.py` keeps."""

# Pruning. A gain is a speed-up over the model that is pruned.
FIRST_GAIN = 1.6  # when one point may be lost; far enough to show how sensitive the model is
MIN_GAIN, MAX_GAIN = 1.08, 1.8  # over the fastest that passed: less is not worth a trial, and more is a blind guess
LAST_GAIN = 1.03  # what is worth a trial at the end, when the time has no other use
SALIENCY_FACTOR = 3.0  # divergence over saliency until it is measured; saliency sees only training text
BOUND_EXPONENT = 1.4  # divergence grows as this power of the bound on the drop, which has a part for its doubt
AIM = 0.92  # the share of the allowed drop that pruning aims at, so that most trials pass
LAST_STAGE_AIM = 0.75  # the same for a last stage, which leaves the rest to the early exits
NEAR_MISS = 1.25  # a round of distillation usually recovers a bound of up to this many times the allowed drop
SUPERVISED_NEAR_MISS = 4.0  # and with supervised rows, of this many

COUNTED_TOKENS = 100_000  # for the embedding matrix; enough to tell which two thousand are the frequent ones

# Students, as shares of the original's FLOPs. Each stage of a cascade should cost about a third of the next.
STUDENT_FLOPS = {"small": 0.08, "medium": 0.25}
# So many times what making and trying a student takes must be left, for a second round and a second student to pay.
SECOND_ROUND, SECOND_STUDENT = 5, 60
FIRST_ROUND_SHARE = 0.45  # of a student's training; once pruned, it takes more steps in the same time
LEAST_HIDDEN_SIZE = 128  # below it, the embeddings lose too much
PRETRAINED_TOKENS = 6_000_000  # after a third as many, a pretrained student is still behind the original's own

# Distillation
STEP_TOKENS = 1000  # enough for the matmuls to outweigh the optimiser
HIDDEN_WEIGHT = 45.0  # of the hidden states' error, which guides far better than the logits' noisy gradient
FISHER_BATCHES = 8  # on which that error's weighting is measured; it has only to find a few directions
RATE_FACTORS = 0.4, 6.0  # times --learning_rate: for a model with half of the FLOPs, and for the smallest
PROJECTION_BATCHES = 8, 80  # the least and the most that a head's projection is fitted on
REPLAY_LAGS = 16, 40  # a cheap student sees each batch again so many batches later, which spares the teacher
SUPERVISED_BATCHES = 2  # for each one of augmented text, where a task has rows whose labels its students learn
MAX_EPOCHS = 15  # past that, a student learns the text by heart, and drifts from the original on other text
LEAST_STEPS, FULL_RATE_STEPS = 50, 400  # fewer only unsettle the weights, and up to that many need a lower rate

# Shares of the time
PROFILE_SHARE = 0.12  # of what is left, for the first profile; tokens beyond that gain little
PRUNING_SHARE = 0.3  # of what is left after it, for pruning a last stage before any student is made
FIRST_STUDENT_SHARE = 0.6  # of what is left, for a pretrained one that comes first; the rest prunes and trains it
PROJECTION_SHARE = 0.1  # of that, for the teacher to encode the text that its projection is fitted on
TIMING_SHARE, FINAL_TIMING_SHARE = 0.003, 0.04  # of the budget: for each trial, and for the selected model
SLACK = 0.03  # of the budget, for steps that run longer than they did before
